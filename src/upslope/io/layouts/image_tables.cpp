#include <fmt/format.h>

#include <algorithm>

#include "upslope/io/layouts/tables.h"

namespace upslope::tables {
namespace {

// diffusers has the scale before the shift in these, and their makers the shift first.
Rule final_modulation() { return {"final_layer.adaLN_modulation.1", "norm_out.linear", Rule::Change::swap_halves}; }

}  // namespace

// XLabs' LoRAs name the processors.
NameRules bfl_flux(const Names& /*names*/) {
  NameRules rules{
      {"img_in", "x_embedder"}, {"txt_in", "context_embedder"}, {"final_layer.linear", "proj_out"}, final_modulation()};
  const NameRules embedder{{"in_layer", "linear_1"}, {"out_layer", "linear_2"}};
  add_inside(rules, "time_in", "time_text_embed.timestep_embedder", embedder);
  add_inside(rules, "vector_in", "time_text_embed.text_embedder", embedder);
  add_inside(rules, "guidance_in", "time_text_embed.guidance_embedder", embedder);
  add_inside(rules, "double_blocks.#", "transformer_blocks.#",
             {
                 {"img_mod.lin", "norm1.linear"},
                 {"img_attn.qkv", "attn.to_{q,k,v}"},
                 {"img_attn.proj", "attn.to_out.0"},
                 {"img_mlp.0", "ff.net.0.proj"},
                 {"img_mlp.2", "ff.net.2"},
                 {"txt_mod.lin", "norm1_context.linear"},
                 {"txt_attn.qkv", "attn.add_{q,k,v}_proj"},
                 {"txt_attn.proj", "attn.to_add_out"},
                 {"txt_mlp.0", "ff_context.net.0.proj"},
                 {"txt_mlp.2", "ff_context.net.2"},
                 {"processor.qkv_lora1", "attn.to_{q,k,v}"},
                 {"processor.proj_lora1", "attn.to_out.0"},
                 {"processor.qkv_lora2", "attn.add_{q,k,v}_proj"},
                 {"processor.proj_lora2", "attn.to_add_out"},
             });
  add_inside(rules, "single_blocks.#", "single_transformer_blocks.#",
             {
                 {"modulation.lin", "norm.linear"},
                 {"linear1", "{attn.to_q,attn.to_k,attn.to_v,proj_mlp}"},
                 {"linear2", "proj_out"},
                 {"processor.qkv_lora", "attn.to_{q,k,v}"},
                 {"processor.proj_lora", "proj_out"},
             });
  for (const std::string leaf : {".scale", ".weight"}) {
    const NameRules norms{{"query_norm" + leaf, "norm_q.weight"}, {"key_norm" + leaf, "norm_k.weight"}};
    add_inside(rules, "single_blocks.#.norm", "single_transformer_blocks.#.attn", norms);
    add_inside(rules, "double_blocks.#.img_attn.norm", "transformer_blocks.#.attn", norms);
    add_inside(rules, "double_blocks.#.txt_attn.norm", "transformer_blocks.#.attn",
               {{"query_norm" + leaf, "norm_added_q.weight"}, {"key_norm" + leaf, "norm_added_k.weight"}});
  }
  return rules;
}

NameRules stability_sd3(const Names& names) {
  const int64_t last = std::max(length_of(names, "joint_blocks"), length_of(names, "transformer_blocks")) - 1;
  NameRules rules{
      {"pos_embed", "pos_embed.pos_embed"},
      {"x_embedder.proj", "pos_embed.proj"},
      {"final_layer.linear", "proj_out"},
      final_modulation(),
      {fmt::format("joint_blocks.{}.context_block.adaLN_modulation.1", last),
       fmt::format("transformer_blocks.{}.norm1_context.linear", last), Rule::Change::swap_halves},
  };
  const NameRules embedder{{"mlp.0", "linear_1"}, {"mlp.2", "linear_2"}};
  add_inside(rules, "t_embedder", "time_text_embed.timestep_embedder", embedder);
  add_inside(rules, "y_embedder", "time_text_embed.text_embedder", embedder);

  const NameRules attention{{"qkv", "to_{q,k,v}"}, {"proj", "to_out.0"}, {"ln_q", "norm_q"}, {"ln_k", "norm_k"}};
  add_inside(rules, "joint_blocks.#.x_block.attn", "transformer_blocks.#.attn", attention);
  add_inside(rules, "joint_blocks.#.x_block.attn2", "transformer_blocks.#.attn2", attention);
  add_inside(rules, "joint_blocks.#", "transformer_blocks.#",
             {
                 {"x_block.adaLN_modulation.1", "norm1.linear"},
                 {"x_block.mlp.fc1", "ff.net.0.proj"},
                 {"x_block.mlp.fc2", "ff.net.2"},
                 {"context_block.adaLN_modulation.1", "norm1_context.linear"},
                 {"context_block.attn.qkv", "attn.add_{q,k,v}_proj"},
                 {"context_block.attn.proj", "attn.to_add_out"},
                 {"context_block.attn.ln_q", "attn.norm_added_q"},
                 {"context_block.attn.ln_k", "attn.norm_added_k"},
                 {"context_block.mlp.fc1", "ff_context.net.0.proj"},
                 {"context_block.mlp.fc2", "ff_context.net.2"},
             });
  return rules;
}

NameRules latent_diffusion_vae(const Names& names) {
  NameRules rules;
  for (const std::string half : {"encoder", "decoder"}) {
    add_inside(rules, half + ".mid.attn_1", half + ".mid_block.attentions.0",
               {{"norm", "group_norm"}, {"q", "to_q"}, {"k", "to_k"}, {"v", "to_v"}, {"proj_out", "to_out.0"}});
    add_inside(rules, half, half,
               {{"mid.block_1", "mid_block.resnets.0"},
                {"mid.block_2", "mid_block.resnets.1"},
                {"norm_out", "conv_norm_out"}});
  }
  const NameRules level{{"block.#.nin_shortcut", "resnets.#.conv_shortcut"},
                        {"block.#", "resnets.#"},
                        {"downsample", "downsamplers.0"},
                        {"upsample", "upsamplers.0"}};
  add_inside(rules, "encoder.down.#", "encoder.down_blocks.#", level);
  const int64_t levels = length_of(names, "decoder.up");
  for (int64_t i = 0; i < levels; ++i) {
    add_inside(rules, fmt::format("decoder.up.{}", i), fmt::format("decoder.up_blocks.{}", levels - 1 - i), level);
  }
  return rules;
}

}  // namespace upslope::tables
