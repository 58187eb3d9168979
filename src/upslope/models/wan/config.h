#pragma once

#include "upslope/io/config.h"

namespace upslope::wan {

/// The defaults are diffusers', which are the 14B model's.
struct TransformerConfig {
  int64_t heads = 40;
  int64_t head_dim = 128;
  int64_t layers = 40;
  int64_t ffn_dim = 13824;
  int64_t text_dim = 4096;
  int64_t time_dim = 256;
  int64_t in_channels = 16;  // An image-to-video model adds a mask and the image's latents to the latents' channels.
  int64_t channels = 16;
  int64_t patch = 2;
  int64_t image_dim = 0;         // This is the width of CLIP's image tokens, or 0 if the model takes none.
  int64_t max_positions = 1024;  // RoPE has this many positions along each axis.
  bool cross_attention_norm = true;
  float epsilon = 1e-6F;

  static TransformerConfig read(const Config& config);

  int64_t width() const { return heads * head_dim; }
  bool operator==(const TransformerConfig&) const = default;
};

}  // namespace upslope::wan
