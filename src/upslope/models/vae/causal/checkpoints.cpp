#include "upslope/models/vae/causal/checkpoints.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "upslope/core/error.h"
#include "upslope/io/layouts/config_inference.h"
#include "upslope/models/vae/checkpoints.h"

namespace upslope::vae::causal {
namespace {

RenameRules original_vae_rules(const Names& names) {
  const RenameRules residual{{"residual.0", "norm1"},
                             {"residual.2", "conv1"},
                             {"residual.3", "norm2"},
                             {"residual.6", "conv2"},
                             {"shortcut", "conv_shortcut"}};
  RenameRules rules{{"conv1", "quant_conv"}, {"conv2", "post_quant_conv"}};
  for (const std::string half : {"encoder", "decoder"}) {
    add_module_rules(rules, half + ".middle.0", half + ".mid_block.resnets.0", residual);
    add_module_rules(rules, half + ".middle.2", half + ".mid_block.resnets.1", residual);
    add_module_rules(
        rules, half, half,
        {{"conv1", "conv_in"}, {"middle.1", "mid_block.attentions.0"}, {"head.0", "norm_out"}, {"head.2", "conv_out"}});
  }

  if (any_starts_with(names,
                      "decoder.upsamples.0.upsamples.")) {  // A residual VAE has a list of layers for each level.
    add_module_rules(rules, "encoder.downsamples.#.downsamples.#", "encoder.down_blocks.#.resnets.#", residual);
    add_module_rules(rules, "decoder.upsamples.#.upsamples.#", "decoder.up_blocks.#.resnets.#", residual);
    rules.push_back({"encoder.downsamples.#.downsamples.#", "encoder.down_blocks.#.downsampler"});
    rules.push_back({"decoder.upsamples.#.upsamples.#", "decoder.up_blocks.#.upsampler"});
    return rules;
  }

  // Any other has one list of layers, which diffusers splits after each of the decoder's resamplers.
  add_module_rules(rules, "encoder.downsamples.#", "encoder.down_blocks.#", residual);
  rules.push_back({"encoder.downsamples.#", "encoder.down_blocks.#"});
  const int64_t layers = module_list_length(names, "decoder.upsamples");
  for (int64_t i = 0, level = 0, first = 0; i < layers; ++i) {
    const std::string layer = fmt::format("decoder.upsamples.{}", i);
    if (any_starts_with(names, layer + ".resample.")) {
      rules.push_back({layer, fmt::format("decoder.up_blocks.{}.upsamplers.0", level++)});
      first = i + 1;
    } else {
      add_module_rules(rules, layer, fmt::format("decoder.up_blocks.{}.resnets.{}", level, i - first), residual);
    }
  }
  return rules;
}

/// The kinds share their weights' names, so only the shapes show a file of another kind.
void require_kind(const ConfigInference& config, Kind wanted, bool is_residual) {
  const Shape& kernel = config.shape("decoder.conv_in.weight", 4);
  Kind found = Kind::qwen_image21;
  if (kernel.rank() == 5 && kernel[2] > 1) found = wanted == Kind::qwen_image && !is_residual ? wanted : Kind::wan;
  require_input(found == wanted, "{} seems to hold an {}, but this model's vae is an {}. Name another file with --vae",
                config.file(), class_name(found), class_name(wanted));
}

LatentStatistics published_statistics(Kind kind, int64_t latents) {
  if (kind == Kind::qwen_image21) return qwen_image21_latents();
  return latents == std::ssize(wan2_2_latents().mean) ? wan2_2_latents() : wan2_1_latents();
}

void infer_vae_config(ConfigInference& config, Kind kind) {
  std::vector<int64_t> multiples = decoder_widths(config);
  const int64_t base = config.has("encoder") ? config.out_features("encoder.conv_in") : multiples[0];
  const bool is_residual = config.has("decoder.up_blocks.0.upsampler");
  require_kind(config, kind, is_residual);
  const std::string first = is_residual ? "encoder.down_blocks.0.resnets.0.conv2" : "encoder.down_blocks.0.conv2";
  const int64_t decoder_base =
      std::max<int64_t>(multiples[0] * base / (config.has("encoder") ? config.out_features(first) : base), 1);
  for (int64_t& multiple : multiples) multiple /= decoder_base;
  std::vector<bool> halves_time;
  for (int64_t i = std::ssize(multiples) - 2; i >= 0; --i) {
    halves_time.push_back(
        config.has(fmt::format("decoder.up_blocks.{}.{}.time_conv", i, is_residual ? "upsampler" : "upsamplers.0")));
  }
  const int64_t channels = config.out_features("decoder.conv_out");
  const int64_t patch = square_side(channels / (channels % 3 == 0 ? 3 : 4));
  const int64_t latents = config.in_features("decoder.conv_in");

  config.set("_class_name", class_name(kind));
  config.set("base_dim", base);
  config.set_or_null("decoder_base_dim", decoder_base != base, decoder_base);
  config.set("dim_mult", multiples);
  config.set("num_res_blocks", config.length("decoder.up_blocks.0.resnets") - 1);
  config.set("temperal_downsample", halves_time);  // The misspelling is diffusers' own.
  config.set("is_residual", is_residual);
  config.set(kind == Kind::qwen_image ? "input_channels" : "in_channels", channels);
  config.set("out_channels", channels);
  config.set_or_null("patch_size", patch > 1, patch);
  config.set("scale_factor_spatial", patch << halves_time.size());
  config.set("scale_factor_temporal", 1 << std::count(halves_time.begin(), halves_time.end(), true));
  config.set("z_dim", latents);
  if (std::ssize(config.given().numbers("latents_mean", {})) == latents) return;
  const LatentStatistics known = published_statistics(kind, latents);
  config.set("latents_mean", known.mean);
  config.set("latents_std", known.deviation);
}

template <Kind kind>
Architecture architecture_of(const char* description) {
  return {.description = description,
          .class_names = {class_name(kind)},
          .layouts = {{"decoder.norm_out.gamma"}, {"decoder.head.0.gamma", original_vae_rules}},
          .infer_config = [](ConfigInference& config) { infer_vae_config(config, kind); }};
}

}  // namespace

const Architecture& architecture(Kind kind) {
  static const std::array all{architecture_of<Kind::wan>("a Wan VAE"),
                              architecture_of<Kind::qwen_image>("an AutoencoderKLQwenImage"),
                              architecture_of<Kind::qwen_image21>("an AutoencoderKLQwenImage21")};
  return all.at(static_cast<size_t>(kind));
}

}  // namespace upslope::vae::causal
