#pragma once

#include "upslope/core/tensor.h"
#include "upslope/io/config.h"

namespace upslope::z_image {

/// One token covers 2 x 2 latents.
inline constexpr int64_t patch = 2;

struct TransformerConfig {
  int64_t width;
  int64_t heads;
  int64_t ffn_dim;
  int64_t layers;
  int64_t refiner_layers;  // The picture and the text each have this many blocks of their own.
  int64_t channels;
  int64_t text_dim;
  float epsilon;
  bool has_qk_norm;
  float time_scale;
  Shape rotary_widths;
  double rope_theta;
  int64_t most_patches;

  static TransformerConfig read(const Config& config);

  int64_t head_dim() const { return width / heads; }
  /// Returns the number of blocks that run in every step: the picture's refiners, and then the main layers.
  int64_t depth() const { return refiner_layers + layers; }
};

}  // namespace upslope::z_image
