#pragma once

#include "upslope/io/config.h"
#include "upslope/models/mmdit/joint_block.h"
#include "upslope/models/transformer.h"
#include "upslope/nn/blocks.h"

namespace upslope::qwen_image {

/// The latents are packed into tokens of 2 x 2 before the transformer sees them.
inline constexpr int64_t patch = 2;

/// The conditioning has the text encoder's states under this key.
inline constexpr const char* text_key = "text_embedding";
/// Returns the key of a reference picture's latents. The pictures count from 0.
inline std::string reference_key(size_t index) { return "reference_" + std::to_string(index); }

struct TransformerConfig {
  mmdit::Sizes sizes;
  int64_t layers;
  int64_t patch_dim;
  int64_t text_dim;
  Shape rotary_widths;
  bool zero_cond_t;  // The reference pictures have no noise, and so are modulated at timestep 0.

  static TransformerConfig read(const Config& config);
};

std::unique_ptr<TransformerModel> load_transformer(const TransformerConfig& config, const nn::Parameters& parameters,
                                                   nn::BlockOffloader& offloader);

}  // namespace upslope::qwen_image
