#pragma once

#include <vector>

#include "upslope/io/config.h"

namespace upslope::vae {

/// The config of diffusers' AutoencoderKL or AutoencoderKLFlux2.
struct KlConfig {
  int64_t latent_channels;
  std::vector<int64_t> encoder_widths;  // The widths are listed from the highest resolution down.
  std::vector<int64_t> decoder_widths;
  int64_t residual_blocks;
  int64_t groups;
  bool use_quant_conv;
  bool use_post_quant_conv;
  bool has_attention;
  bool overflows_fp16;

  // Latents are normalised by one scale and shift, or else by a batch norm over each patch of latents.
  float scale = 1;
  float shift = 0;
  bool has_batch_norm = false;
  float batch_norm_epsilon = 0;
  int64_t patch = 1;
  bool clamps = true;  // The decoder clamps its pixels, which diffusers leaves to its pipelines.

  static KlConfig read(const Config& config);
  static KlConfig read_flux2(const Config& config);

  int64_t spatial_scale() const { return int64_t{1} << (decoder_widths.size() - 1); }
};

}  // namespace upslope::vae
