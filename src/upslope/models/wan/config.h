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
  int64_t image_dim = 0;               // This is the width of CLIP's image tokens, or 0 if the model takes none.
  int64_t max_positions = 1024;        // RoPE has this many positions along each axis.
  int64_t image_positions = 0;         // FLF2V has a learned position for each CLIP token of its two pictures.
  std::vector<int64_t> vace_layers{};  // A VACE block adds to the output of each of these blocks, in ascending order.
  int64_t vace_channels = 0;
  bool cross_attention_norm = true;
  float epsilon = 1e-6F;

  static TransformerConfig read(const Config& config);

  int64_t width() const { return heads * head_dim; }
  /// Returns the number of blocks, including VACE's.
  int64_t depth() const { return layers + std::ssize(vace_layers); }
  bool operator==(const TransformerConfig&) const = default;
};

/// Whether a config in diffusers' keys is that of a VACE transformer.
bool is_vace_config(const Config& config);

}  // namespace upslope::wan
