#include <fmt/format.h>

#include "upslope/io/layouts/tables.h"

namespace upslope::tables {

NameRules wan_transformer(const Names& /*names*/) {
  const NameRules attention{{"q", "to_q"},           {"k", "to_k"},           {"v", "to_v"},
                            {"o", "to_out.0"},       {"norm_q", "norm_q"},    {"norm_k", "norm_k"},
                            {"k_img", "add_k_proj"}, {"v_img", "add_v_proj"}, {"norm_k_img", "norm_added_k"}};
  NameRules rules{
      {"blocks.#.norm3", "blocks.#.norm2"},
      {"blocks.#.ffn.0", "blocks.#.ffn.net.0.proj"},
      {"blocks.#.ffn.2", "blocks.#.ffn.net.2"},
      {"blocks.#.modulation", "blocks.#.scale_shift_table"},
      {"head.head", "proj_out"},
      {"head.modulation", "scale_shift_table"},
      {"time_embedding.0", "condition_embedder.time_embedder.linear_1"},
      {"time_embedding.2", "condition_embedder.time_embedder.linear_2"},
      {"text_embedding.0", "condition_embedder.text_embedder.linear_1"},
      {"text_embedding.2", "condition_embedder.text_embedder.linear_2"},
      {"time_projection.1", "condition_embedder.time_proj"},
  };
  add_inside(rules, "blocks.#.self_attn", "blocks.#.attn1", attention);
  add_inside(rules, "blocks.#.cross_attn", "blocks.#.attn2", attention);
  add_inside(rules, "img_emb", "condition_embedder.image_embedder",
             {{"proj.0", "norm1"}, {"proj.1", "ff.net.0.proj"}, {"proj.3", "ff.net.2"}, {"proj.4", "norm2"}});
  return rules;
}

// The published image-to-video conversions hold this norm, which nothing uses.
NameRules diffusers_wan_transformer(const Names& /*names*/) { return {{"blocks.#.attn2.norm_added_q", ""}}; }

NameRules wan_vae(const Names& names) {
  const NameRules residual{{"residual.0", "norm1"},
                           {"residual.2", "conv1"},
                           {"residual.3", "norm2"},
                           {"residual.6", "conv2"},
                           {"shortcut", "conv_shortcut"}};
  NameRules rules{{"conv1", "quant_conv"}, {"conv2", "post_quant_conv"}};
  for (const std::string half : {"encoder", "decoder"}) {
    add_inside(rules, half + ".middle.0", half + ".mid_block.resnets.0", residual);
    add_inside(rules, half + ".middle.2", half + ".mid_block.resnets.1", residual);
    add_inside(
        rules, half, half,
        {{"conv1", "conv_in"}, {"middle.1", "mid_block.attentions.0"}, {"head.0", "norm_out"}, {"head.2", "conv_out"}});
  }

  if (any_starts_with(names, "decoder.upsamples.0.upsamples.")) {  // Wan2.2 has a list for each level
    add_inside(rules, "encoder.downsamples.#.downsamples.#", "encoder.down_blocks.#.resnets.#", residual);
    add_inside(rules, "decoder.upsamples.#.upsamples.#", "decoder.up_blocks.#.resnets.#", residual);
    rules.push_back({"encoder.downsamples.#.downsamples.#", "encoder.down_blocks.#.downsampler"});
    rules.push_back({"decoder.upsamples.#.upsamples.#", "decoder.up_blocks.#.upsampler"});
    return rules;
  }

  // Wan2.1 has one list, which diffusers cuts after each of the decoder's resamplers.
  add_inside(rules, "encoder.downsamples.#", "encoder.down_blocks.#", residual);
  rules.push_back({"encoder.downsamples.#", "encoder.down_blocks.#"});
  const int64_t layers = length_of(names, "decoder.upsamples");
  for (int64_t i = 0, level = 0, first = 0; i < layers; ++i) {
    const std::string layer = fmt::format("decoder.upsamples.{}", i);
    if (any_starts_with(names, layer + ".resample.")) {
      rules.push_back({layer, fmt::format("decoder.up_blocks.{}.upsamplers.0", level++)});
      first = i + 1;
    } else {
      add_inside(rules, layer, fmt::format("decoder.up_blocks.{}.resnets.{}", level, i - first), residual);
    }
  }
  return rules;
}

}  // namespace upslope::tables
