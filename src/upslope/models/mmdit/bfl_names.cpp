#include "upslope/models/mmdit/bfl_names.h"

namespace upslope::mmdit {

// The final modulation has the shift before the scale, where diffusers has the scale first.
void add_bfl_rules(RenameRules& rules, const std::string& embedders) {
  rules.insert(rules.end(), {{"img_in", "x_embedder"},
                             {"txt_in", "context_embedder"},
                             {"final_layer.linear", "proj_out"},
                             {"final_layer.adaLN_modulation.1", "norm_out.linear", RenameRule::Change::swap_halves}});
  const RenameRules embedder{{"in_layer", "linear_1"}, {"out_layer", "linear_2"}};
  add_module_rules(rules, "time_in", embedders + ".timestep_embedder", embedder);
  add_module_rules(rules, "guidance_in", embedders + ".guidance_embedder", embedder);
  add_module_rules(rules, "double_blocks.#", "transformer_blocks.#",
                   {{"img_attn.qkv", "attn.to_{q,k,v}"},
                    {"img_attn.proj", "attn.to_out.0"},
                    {"txt_attn.qkv", "attn.add_{q,k,v}_proj"},
                    {"txt_attn.proj", "attn.to_add_out"}});
  for (const std::string leaf : {".scale", ".weight"}) {
    const RenameRules norms{{"query_norm" + leaf, "norm_q.weight"}, {"key_norm" + leaf, "norm_k.weight"}};
    add_module_rules(rules, "single_blocks.#.norm", "single_transformer_blocks.#.attn", norms);
    add_module_rules(rules, "double_blocks.#.img_attn.norm", "transformer_blocks.#.attn", norms);
    add_module_rules(rules, "double_blocks.#.txt_attn.norm", "transformer_blocks.#.attn",
                     {{"query_norm" + leaf, "norm_added_q.weight"}, {"key_norm" + leaf, "norm_added_k.weight"}});
  }
}

}  // namespace upslope::mmdit
