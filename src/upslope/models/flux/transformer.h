#pragma once

#include "upslope/io/config.h"
#include "upslope/models/mmdit/joint_block.h"
#include "upslope/models/transformer.h"
#include "upslope/nn/blocks.h"

namespace upslope::flux {

/// The latents are packed into tokens of 2 x 2 before the transformer sees them.
inline constexpr int64_t patch = 2;

/// Kontext's conditioning: a picture's latents, of any size, whose tokens follow the noisy ones.
inline constexpr const char* reference_key = "reference_latents";
/// Fill's conditioning: the masked picture's latents and then the mask, as channels that follow the noisy ones.
inline constexpr const char* masked_key = "masked_image_latents";

/// Returns the channels of one of Fill's tokens: the noisy latents, the masked picture's, and the mask's pixels.
constexpr int64_t fill_channels(int64_t patch_dim, int64_t vae_scale) {
  return (2 * patch_dim) + (patch * vae_scale * patch * vae_scale);
}

struct TransformerConfig {
  mmdit::Sizes sizes;
  int64_t joint_layers;
  int64_t single_layers;
  int64_t input_dim;  // This is patch_dim, except in Fill.
  int64_t patch_dim;
  int64_t text_dim;
  int64_t pooled_dim;
  bool takes_guidance;
  Shape rotary_widths;

  static TransformerConfig read(const Config& config);
};

std::unique_ptr<TransformerModel> load_transformer(const TransformerConfig& config, const nn::Parameters& parameters,
                                                   nn::BlockOffloader& offloader);

}  // namespace upslope::flux
