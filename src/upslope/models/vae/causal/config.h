#pragma once

#include <string_view>
#include <vector>

#include "upslope/io/config.h"
#include "upslope/models/vae/causal/latent_statistics.h"

namespace upslope::vae::causal {

/// diffusers' classes of this network. Each has its own config keys and defaults.
enum class Kind : uint8_t {
  wan,           // AutoencoderKLWan
  qwen_image,    // AutoencoderKLQwenImage
  qwen_image21,  // AutoencoderKLQwenImage21, whose convolutions are 2D
};

const char* class_name(Kind kind);

/// The config of each kind's published VAE, for random_model(). diffusers' defaults are the published sizes.
inline constexpr std::string_view real_config = "{}";

struct VaeConfig {
  int64_t encoder_dim = 96;
  int64_t decoder_dim = 96;
  int64_t channels = 3;      // A pixel has 4 channels with alpha.
  int64_t patch = 1;         // Squares of patch x patch pixels are first folded into the channels.
  bool is_residual = false;  // A residual VAE has a shortcut around each level.
  int64_t time_kernel = 3;   // A convolution sees this many frames. At 1, the VAE takes only pictures.
  int64_t latent_channels = 16;
  std::vector<int64_t> dim_mult{1, 2, 4, 4};
  int64_t residual_blocks = 2;
  std::vector<bool> halves_time{false, true, true};  // There is an entry for each of the encoder's downsamplers.
  std::vector<float> latents_mean = as_floats(wan2_1_latents().mean);
  std::vector<float> latents_std = as_floats(wan2_1_latents().deviation);

  static VaeConfig read(const Config& config, Kind kind);

  /// Returns the number of channels that a patch of pixels is folded into.
  int64_t patch_channels() const { return channels * patch * patch; }
  /// Returns the number of pixels along a side of one latent.
  int64_t spatial_scale() const { return patch << halves_time.size(); }
  /// Returns the number of frames that each latent frame decodes to, except the first, which gives one.
  int64_t temporal_scale() const;
};

}  // namespace upslope::vae::causal
