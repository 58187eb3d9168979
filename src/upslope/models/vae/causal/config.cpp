#include "upslope/models/vae/causal/config.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "upslope/io/json.h"

namespace upslope::vae::causal {
namespace {

VaeConfig defaults_of(Kind kind) {
  if (kind != Kind::qwen_image21) return {};
  return {.decoder_dim = 144,
          .channels = 4,
          .is_residual = true,
          .time_kernel = 1,
          .latent_channels = 64,
          .dim_mult = {1, 2, 4, 8, 8},
          .halves_time = {false, true, true, true},
          .latents_mean = as_floats(qwen_image21_latents().mean),
          .latents_std = as_floats(qwen_image21_latents().deviation)};
}

/// Reads the keys in which the kinds differ.
void read_own_keys(const Config& config, Kind kind, VaeConfig& c) {
  if (kind == Kind::qwen_image) {
    config.require_one_of("input_channels", {"3", "4"});
    c.channels = config.size("input_channels", c.channels);
    c.decoder_dim = c.encoder_dim;
    return;
  }
  // A null decoder_base_dim means base_dim, whatever the default is.
  const bool follows_encoder = kind == Kind::wan || config.json().contains("decoder_base_dim");
  c.decoder_dim = config.size("decoder_base_dim", follows_encoder ? c.encoder_dim : c.decoder_dim);
  c.patch = config.size("patch_size", c.patch);
  c.is_residual = config.flag("is_residual", c.is_residual);
  const int64_t outputs = config.size("out_channels", c.channels);
  if (kind == Kind::qwen_image21) {
    config.require_equal("in_channels", config.size("in_channels", c.channels), outputs, "as out_channels is");
    if (outputs == 3 * c.patch * c.patch) c.channels = 3;
  }
  config.require_equal("out_channels", outputs, c.patch_channels(), "as patch_size gives");
}

}  // namespace

const char* class_name(Kind kind) {
  constexpr std::array names{"AutoencoderKLWan", "AutoencoderKLQwenImage", "AutoencoderKLQwenImage21"};
  return names.at(static_cast<size_t>(kind));
}

VaeConfig VaeConfig::read(const Config& config, Kind kind) {
  config.require_one_of("_class_name", {fmt::format("{:?}", class_name(kind))});
  config.require_one_of("attn_scales", {"[]"});

  VaeConfig c = defaults_of(kind);
  c.encoder_dim = config.size("base_dim", c.encoder_dim);
  read_own_keys(config, kind, c);
  c.latent_channels = config.size("z_dim", c.latent_channels);
  c.dim_mult = config.sizes("dim_mult", c.dim_mult);
  c.residual_blocks = config.size("num_res_blocks", c.residual_blocks);
  c.halves_time = config.flags("temperal_downsample", c.halves_time);  // The misspelling is diffusers' own.
  c.latents_mean = config.numbers("latents_mean", c.latents_mean);
  c.latents_std = config.numbers("latents_std", c.latents_std);
  config.require(!c.dim_mult.empty() && c.dim_mult.size() <= 8, "dim_mult", "a list of 1 to 8 numbers");
  config.require(c.halves_time.size() + 1 == c.dim_mult.size(), "temperal_downsample", "one shorter than dim_mult");
  config.require(std::ssize(c.latents_mean) == c.latent_channels, "latents_mean", "a list of z_dim numbers");
  config.require(std::ssize(c.latents_std) == c.latent_channels, "latents_std", "a list of z_dim numbers");
  const auto require_scale = [&](const char* key, int64_t scale) {
    config.require_equal(key, config.size(key, scale), scale, "as the layers give");
  };
  if (kind != Kind::qwen_image) require_scale("scale_factor_spatial", c.spatial_scale());
  if (kind == Kind::wan) require_scale("scale_factor_temporal", c.temporal_scale());
  return c;
}

int64_t VaeConfig::temporal_scale() const {
  return int64_t{1} << std::count(halves_time.begin(), halves_time.end(), true);
}

}  // namespace upslope::vae::causal
