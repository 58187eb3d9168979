#include "upslope/models/vae/config.h"

#include <algorithm>

namespace upslope::vae {
namespace {

bool divides_all(int64_t groups, const std::vector<int64_t>& widths) {
  return std::ranges::all_of(widths, [&](int64_t width) { return width % groups == 0; });
}

/// Reads the keys that both classes have. The other arguments are the defaults in which they differ.
KlConfig read_network(const Config& config, int64_t latent_channels, const std::vector<int64_t>& default_widths,
                      int64_t residual_blocks) {
  config.require_one_of("act_fn", {R"("silu")"});
  config.require_one_of("in_channels", {"3"});
  config.require_one_of("out_channels", {"3"});
  const std::vector<int64_t> widths = config.sizes("block_out_channels", default_widths);
  KlConfig c{.latent_channels = config.size("latent_channels", latent_channels),
             .encoder_widths = widths,
             .decoder_widths = widths,
             .residual_blocks = config.size("layers_per_block", residual_blocks),
             .groups = config.size("norm_num_groups", 32),
             .use_quant_conv = config.flag("use_quant_conv", true),
             .use_post_quant_conv = config.flag("use_post_quant_conv", true),
             .has_attention = config.flag("mid_block_add_attention", true),
             .overflows_fp16 = config.flag("force_upcast", true)};
  config.require(!widths.empty() && widths.size() <= 8, "block_out_channels", "a list of 1 to 8 numbers");
  config.require(divides_all(c.groups, widths), "norm_num_groups", "a factor of each of block_out_channels");
  return c;
}

}  // namespace

KlConfig KlConfig::read(const Config& config) {
  config.require_one_of("_class_name", {R"("AutoencoderKL")"});
  KlConfig c = read_network(config, 4, {64}, 1);
  c.scale = static_cast<float>(config.positive("scaling_factor", 0.18215));
  c.shift = static_cast<float>(config.number("shift_factor", 0));
  return c;
}

KlConfig KlConfig::read_flux2(const Config& config) {
  config.require_one_of("_class_name", {R"("AutoencoderKLFlux2")"});
  config.require_one_of("patch_size", {"[2, 2]"});  // diffusers' pipelines make no other patches.
  KlConfig c = read_network(config, 32, {128, 256, 512, 512}, 2);
  c.decoder_widths = config.sizes("decoder_block_out_channels", c.encoder_widths);
  config.require(c.decoder_widths.size() == c.encoder_widths.size() && divides_all(c.groups, c.decoder_widths),
                 "decoder_block_out_channels", "a multiple of norm_num_groups for each of block_out_channels");
  c.has_batch_norm = true;
  c.batch_norm_epsilon = static_cast<float>(config.number("batch_norm_eps", 1e-4));
  c.patch = 2;
  return c;
}

}  // namespace upslope::vae
