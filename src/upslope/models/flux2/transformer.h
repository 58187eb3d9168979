#pragma once

#include "upslope/io/config.h"
#include "upslope/models/mmdit/joint_block.h"
#include "upslope/models/transformer.h"
#include "upslope/nn/blocks.h"
#include "upslope/nn/positions.h"

namespace upslope::flux2 {

/// The latents are packed into tokens of 2 x 2 before the transformer sees them.
inline constexpr int64_t patch = 2;

struct TransformerConfig {
  mmdit::Sizes sizes;
  int64_t joint_layers;
  int64_t single_layers;
  int64_t swiglu_width;
  int64_t patch_dim;
  int64_t text_dim;
  int64_t sinusoids;
  bool has_guidance_embedder;
  nn::Rope rope;  // Its axes are the picture's index, the row, the column and the place in the text.

  static TransformerConfig read(const Config& config);
};

/// Returns the conditioning's key for a reference picture's latents [1, channels, 1, height, width], counted from 0.
std::string reference_key(int64_t index);

std::unique_ptr<TransformerModel> load_transformer(const TransformerConfig& config, const nn::Parameters& parameters,
                                                   nn::BlockOffloader& offloader);

}  // namespace upslope::flux2
