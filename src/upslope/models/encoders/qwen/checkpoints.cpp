#include "upslope/models/encoders/qwen/checkpoints.h"

#include "upslope/core/error.h"
#include "upslope/io/layouts/config_inference.h"
#include "upslope/models/encoders/qwen/config.h"

namespace upslope::qwen {
namespace {

RenameRules transformers_rules(const Names& /*names*/) {
  return {{"model.language_model", "model"},      {"model.visual", "visual"}, {"language_model", "model"},
          {"embed_tokens", "model.embed_tokens"}, {"layers", "model.layers"}, {"norm", "model.norm"}};
}

RenameRules gguf_rules(const Names& /*names*/) {
  RenameRules rules{{"token_embd", "model.embed_tokens"}, {"output_norm", "model.norm"}, {"output", "lm_head"}};
  add_module_rules(rules, "blk.#", "model.layers.#",
                   {
                       {"attn_norm", "input_layernorm"},
                       {"attn_q", "self_attn.q_proj"},
                       {"attn_k", "self_attn.k_proj"},
                       {"attn_v", "self_attn.v_proj"},
                       {"attn_output", "self_attn.o_proj"},
                       {"attn_q_norm", "self_attn.q_norm"},
                       {"attn_k_norm", "self_attn.k_norm"},
                       {"ffn_norm", "post_attention_layernorm"},
                       {"ffn_gate", "mlp.gate_proj"},
                       {"ffn_up", "mlp.up_proj"},
                       {"ffn_down", "mlp.down_proj"},
                   });
  return rules;
}

/// Without its vision tower, Qwen3-VL has the same tensors as Qwen3, so then the given config decides.
std::string infer_model_type(const ConfigInference& config) {
  if (config.has("model.layers.0.self_attn.q_norm")) {
    return config.has("visual") || config.given().text("model_type", "") == "qwen3_vl" ? "qwen3_vl" : "qwen3";
  }
  return config.has_weight("model.layers.0.self_attn.q_proj.bias") ? "qwen2_5_vl" : "llama";
}

Json infer_text_config(const ConfigInference& config, const Config& given) {
  const std::string attention = "model.layers.0.self_attn.";
  const int64_t queries = config.out_features(attention + "q_proj");
  const int64_t given_head = given.size("hidden_size", 0) / given.size("num_attention_heads", 1);
  const int64_t head_dim = config.has(attention + "q_norm") ? config.out_features(attention + "q_norm")
                                                            : config.head_dim(queries, {given_head, 128});
  Json text = given.json();
  text.update({{"vocab_size", config.out_features("model.embed_tokens")},
               {"hidden_size", config.out_features("model.layers.0.input_layernorm")},
               {"intermediate_size", config.out_features("model.layers.0.mlp.gate_proj")},
               {"num_hidden_layers", config.length("model.layers")},
               {"num_attention_heads", queries / head_dim},
               {"num_key_value_heads", config.out_features(attention + "k_proj") / head_dim},
               {"head_dim", head_dim},
               {"attention_bias", config.has_weight(attention + "o_proj.bias")}});
  return text;
}

Json infer_vision_config(const ConfigInference& config, const Config& given, bool is_qwen3) {
  const Shape& patches = config.shape("visual.patch_embed.proj.weight", 5);
  const std::string merger = is_qwen3 ? "visual.merger.linear_fc2" : "visual.merger.mlp.2";
  const int64_t depth = config.length("visual.blocks");
  Json vision = given.json();
  vision.update({{"depth", depth},
                 {"hidden_size", patches[0]},
                 {"temporal_patch_size", patches[2]},
                 {"patch_size", patches[3]},
                 {"spatial_merge_size", square_side(config.in_features(merger) / patches[0])},
                 {"out_hidden_size", config.out_features(merger)},
                 {"intermediate_size",
                  config.out_features(is_qwen3 ? "visual.blocks.0.mlp.linear_fc1" : "visual.blocks.0.mlp.gate_proj")}});
  if (is_qwen3) {
    vision["num_position_embeddings"] = config.out_features("visual.pos_embed");
    // The published towers have 24 or 27 layers, and each depth has its own layers for DeepStack.
    if (depth != given.size("depth", 0))
      vision["deepstack_visual_indexes"] = depth == 24 ? Json{5, 11, 17} : Json{8, 16, 24};
  }
  return vision;
}

std::string_view published_config(std::string_view type) {
  if (type == "qwen2_5_vl") return qwen2_5_vl_7b_config;
  return type == "qwen3_vl" ? qwen3_vl_8b_config : qwen3_8b_config;
}

void infer_encoder_config(ConfigInference& config) {
  const std::string type = infer_model_type(config);
  // Shapes do not show such values as rope_theta, which all the published sizes of one kind share.
  const Config given =
      config.given().has("model_type") ? config.given() : Config(Json::parse(published_config(type)), config.file());
  const Json text = infer_text_config(config, text_config(given));
  config.set("model_type", type);
  config.set("vocab_size", text["vocab_size"]);
  config.set("text_config", text);
  config.erase("vision_config");
  if (config.has("visual")) {
    config.set("vision_config", infer_vision_config(config, nested_config(given, "vision_config"), type == "qwen3_vl"));
  }
}

void require_same_qwen(const Config& expected, const Config& inferred, const std::string& component,
                       const std::filesystem::path& path) {
  const std::string type = inferred.text("model_type", "");
  require_input(type == expected.text("model_type", type),
                "{} seems to hold a {}, but this model's {} is a {}. Name another file with --{}", path.string(), type,
                component, expected.text("model_type", ""), component);
  // Some pipelines count hidden states from the end, so a file that lacks the last layers would give the wrong ones.
  const Config wanted = text_config(expected);
  const Config found = text_config(inferred);
  const int64_t layers = found.size("num_hidden_layers", 0);
  require_input(wanted.size("hidden_size", 0) != found.size("hidden_size", 0) ||
                    layers == wanted.size("num_hidden_layers", layers),
                "{} has {} layers, but this model's {} has {}. Name another file with --{}", path.string(), layers,
                component, wanted.size("num_hidden_layers", 0), component);
}

}  // namespace

const Architecture& architecture() {
  static const Architecture encoder{
      .description = "a Qwen text encoder",
      .class_names = {"Qwen3Model", "Qwen3ForCausalLM", "Qwen2_5_VLModel", "Qwen2_5_VLForConditionalGeneration",
                      "Qwen3VLModel", "Qwen3VLForConditionalGeneration"},
      .layouts = {{"model.layers.0.post_attention_layernorm.weight", transformers_rules},
                  {"model.language_model.layers.0.post_attention_layernorm.weight", transformers_rules},
                  {"language_model.layers.0.post_attention_layernorm.weight", transformers_rules},
                  {"layers.0.post_attention_layernorm.weight", transformers_rules},
                  {"blk.0.attn_output.weight", gguf_rules}},
      .infer_config = infer_encoder_config,
      .require_match = require_same_qwen};
  return encoder;
}

}  // namespace upslope::qwen
