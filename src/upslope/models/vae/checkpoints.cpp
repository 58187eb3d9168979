#include "upslope/models/vae/checkpoints.h"

#include <fmt/format.h>

#include "upslope/core/error.h"
#include "upslope/io/layouts/config_inference.h"

namespace upslope::vae {
namespace {

constexpr const char* batch_norm_marker = "bn.running_mean";

RenameRules latent_diffusion_rules(const Names& names) {
  RenameRules rules{{"encoder.quant_conv", "quant_conv"}, {"decoder.post_quant_conv", "post_quant_conv"}};
  for (const std::string half : {"encoder", "decoder"}) {
    add_module_rules(rules, half + ".mid.attn_1", half + ".mid_block.attentions.0",
                     {{"norm", "group_norm"}, {"q", "to_q"}, {"k", "to_k"}, {"v", "to_v"}, {"proj_out", "to_out.0"}});
    add_module_rules(rules, half, half,
                     {{"mid.block_1", "mid_block.resnets.0"},
                      {"mid.block_2", "mid_block.resnets.1"},
                      {"norm_out", "conv_norm_out"}});
  }
  const RenameRules level{{"block.#.nin_shortcut", "resnets.#.conv_shortcut"},
                          {"block.#", "resnets.#"},
                          {"downsample", "downsamplers.0"},
                          {"upsample", "upsamplers.0"}};
  add_module_rules(rules, "encoder.down.#", "encoder.down_blocks.#", level);
  const int64_t levels = module_list_length(names, "decoder.up");
  for (int64_t i = 0; i < levels; ++i) {
    add_module_rules(rules, fmt::format("decoder.up.{}", i), fmt::format("decoder.up_blocks.{}", levels - 1 - i),
                     level);
  }
  return rules;
}

void infer_vae_config(ConfigInference& config) {
  const std::vector<int64_t> widths = decoder_widths(config);
  config.set("_class_name", "AutoencoderKL");
  config.set("block_out_channels", widths);
  config.set("down_block_types", std::vector<std::string>(widths.size(), "DownEncoderBlock2D"));
  config.set("up_block_types", std::vector<std::string>(widths.size(), "UpDecoderBlock2D"));
  config.set("layers_per_block", config.length("decoder.up_blocks.0.resnets") - 1);
  config.set("latent_channels", config.in_features("decoder.conv_in"));
  config.set("out_channels", config.out_features("decoder.conv_out"));
  config.set("mid_block_add_attention", config.has("decoder.mid_block.attentions"));
  config.set("use_quant_conv", config.has("quant_conv"));
  config.set("use_post_quant_conv", config.has("post_quant_conv"));
}

void infer_flux2_config(ConfigInference& config) {
  infer_vae_config(config);
  config.set("_class_name", "AutoencoderKLFlux2");
  std::vector<int64_t> widths = decoder_widths(config);
  config.set("decoder_block_out_channels", widths);
  if (!config.has("encoder")) return;
  for (size_t i = 0; i < widths.size(); ++i) {
    widths[i] = config.out_features(fmt::format("encoder.down_blocks.{}.resnets.0.conv2", i));
  }
  config.set("block_out_channels", widths);
}

/// AutoencoderKLFlux2 has all of AutoencoderKL's names, so no marker tells them apart.
void infer_plain_config(ConfigInference& config) {
  require_input(!config.has_weight(batch_norm_marker),
                "{} seems to hold an AutoencoderKLFlux2, but this model's vae is an AutoencoderKL. Name another file "
                "with --vae",
                config.file());
  infer_vae_config(config);
}

}  // namespace

const Architecture& architecture() {
  static const Architecture autoencoder{
      .description = "an image VAE",
      .class_names = {"AutoencoderKL"},
      .layouts = {{"decoder.conv_norm_out.weight"}, {"decoder.mid.block_1.conv1.weight", latent_diffusion_rules}},
      .infer_config = infer_plain_config};
  return autoencoder;
}

const Architecture& flux2_architecture() {
  // The rules leave diffusers' names as they are, so one layout serves both.
  static const Architecture autoencoder{.description = "an AutoencoderKLFlux2",
                                        .class_names = {"AutoencoderKLFlux2"},
                                        .layouts = {{batch_norm_marker, latent_diffusion_rules}},
                                        .infer_config = infer_flux2_config};
  return autoencoder;
}

std::vector<int64_t> decoder_widths(const ConfigInference& config) {
  constexpr int64_t most_levels = 8;
  const int64_t levels = config.length("decoder.up_blocks");
  require_input(levels >= 1 && levels <= most_levels, "{} is a VAE of {} levels, not 1 to {}. Use another file",
                config.file(), levels, most_levels);
  std::vector<int64_t> widths;
  for (int64_t i = levels - 1; i >= 0; --i) {
    widths.push_back(config.out_features(fmt::format("decoder.up_blocks.{}.resnets.0.conv2", i)));
  }
  return widths;
}

}  // namespace upslope::vae
