#include "upslope/io/layouts/tables.h"

namespace upslope::tables {
namespace {

/// transformers 5 saves a lone tower with no prefix. A whole CLIP has the `other` tower too.
NameRules clip_tower(const std::string& tower, const std::string& other, const std::string& other_projection) {
  NameRules rules{{"logit_scale", ""},
                  {other, ""},
                  {other_projection, ""},
                  {"embeddings.position_ids", ""},
                  {tower + ".embeddings.position_ids", ""}};
  for (const char* name : {"embeddings", "encoder", "final_layer_norm", "pre_layrnorm", "post_layernorm"}) {
    rules.push_back({name, tower + "." + name});
  }
  return rules;
}

}  // namespace

NameRules transformers_clip_text(const Names& /*names*/) {
  return clip_tower("text_model", "vision_model", "visual_projection");
}

NameRules transformers_clip_vision(const Names& /*names*/) {
  return clip_tower("vision_model", "text_model", "text_projection");
}

NameRules wan_clip(const Names& /*names*/) {
  NameRules rules{
      {"textual", ""}, {"log_scale", ""}, {"visual.head", "visual_projection.weight", Rule::Change::transpose}};
  add_inside(rules, "visual", "vision_model",
             {
                 {"cls_embedding", "embeddings.class_embedding"},
                 {"patch_embedding", "embeddings.patch_embedding"},
                 {"pos_embedding", "embeddings.position_embedding.weight"},
                 {"pre_norm", "pre_layrnorm"},  // transformers' spelling
                 {"post_norm", "post_layernorm"},
             });
  add_inside(rules, "visual.transformer.#", "vision_model.encoder.layers.#",
             {
                 {"norm1", "layer_norm1"},
                 {"attn.to_qkv", "self_attn.{q,k,v}_proj"},
                 {"attn.proj", "self_attn.out_proj"},
                 {"norm2", "layer_norm2"},
                 {"mlp.0", "mlp.fc1"},
                 {"mlp.2", "mlp.fc2"},
             });
  return rules;
}

NameRules transformers_t5(const Names& names) {
  return {{"spiece_model", ""},
          {"logit_scale", ""},
          {"encoder.embed_tokens", names.contains("shared.weight") ? "" : "shared"}};
}

NameRules wan_t5(const Names& /*names*/) {
  NameRules rules{{"token_embedding", "shared"}, {"norm", "encoder.final_layer_norm"}, {"spiece_model", ""}};
  add_inside(rules, "blocks.#", "encoder.block.#.layer",
             {
                 {"norm1", "0.layer_norm"},
                 {"attn", "0.SelfAttention"},
                 {"pos_embedding.embedding", "0.SelfAttention.relative_attention_bias"},
                 {"norm2", "1.layer_norm"},
                 {"ffn.gate.0", "1.DenseReluDense.wi_0"},
                 {"ffn.fc1", "1.DenseReluDense.wi_1"},
                 {"ffn.fc2", "1.DenseReluDense.wo"},
             });
  return rules;
}

NameRules gguf_t5(const Names& /*names*/) {
  NameRules rules{{"token_embd", "shared"},
                  {"enc.output_norm", "encoder.final_layer_norm"},
                  {"dec", "decoder"},
                  {"output", "lm_head"}};
  add_inside(rules, "enc.blk.#", "encoder.block.#.layer",
             {
                 {"attn_norm", "0.layer_norm"},
                 {"attn_q", "0.SelfAttention.q"},
                 {"attn_k", "0.SelfAttention.k"},
                 {"attn_v", "0.SelfAttention.v"},
                 {"attn_o", "0.SelfAttention.o"},
                 {"attn_rel_b", "0.SelfAttention.relative_attention_bias"},
                 {"ffn_norm", "1.layer_norm"},
                 {"ffn_gate", "1.DenseReluDense.wi_0"},
                 {"ffn_up", "1.DenseReluDense.wi_1"},
                 {"ffn_down", "1.DenseReluDense.wo"},
             });
  return rules;
}

}  // namespace upslope::tables
