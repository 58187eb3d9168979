#include "upslope/models/krea2/checkpoints.h"

#include "upslope/io/layouts/config_inference.h"
#include "upslope/io/layouts/variant.h"
#include "upslope/io/lora/lora_file.h"
#include "upslope/io/model_files.h"
#include "upslope/models/encoders/qwen/checkpoints.h"
#include "upslope/models/encoders/qwen/config.h"
#include "upslope/models/vae/causal/checkpoints.h"

namespace upslope::krea2 {
namespace {

/// Krea's own names, which ComfyUI's files have too.
RenameRules krea_rules(const Names& /*names*/) {
  RenameRules rules{{"first", "img_in"},
                    {"tmlp.0", "time_embed.linear_1"},
                    {"tmlp.2", "time_embed.linear_2"},
                    {"tproj.1", "time_mod_proj"},
                    {"txtmlp.0.scale", "txt_in.norm.weight"},
                    {"txtmlp.1", "txt_in.linear_1"},
                    {"txtmlp.3", "txt_in.linear_2"},
                    {"txtfusion.projector", "text_fusion.projector"},
                    {"last.linear", "final_layer.linear"},
                    {"last.norm.scale", "final_layer.norm.weight"},
                    {"last.modulation.lin", "final_layer.scale_shift_table"}};
  const RenameRules block{{"attn.wq", "attn.to_q"},
                          {"attn.wk", "attn.to_k"},
                          {"attn.wv", "attn.to_v"},
                          {"attn.wo", "attn.to_out.0"},
                          {"attn.gate", "attn.to_gate"},
                          {"attn.qknorm.qnorm.scale", "attn.norm_q.weight"},
                          {"attn.qknorm.knorm.scale", "attn.norm_k.weight"},
                          {"mlp.gate", "ff.gate"},
                          {"mlp.up", "ff.up"},
                          {"mlp.down", "ff.down"},
                          {"prenorm.scale", "norm1.weight"},
                          {"postnorm.scale", "norm2.weight"},
                          {"mod.lin", "scale_shift_table"}};
  add_module_rules(rules, "blocks.#", "transformer_blocks.#", block);
  add_module_rules(rules, "txtfusion.layerwise_blocks.#", "text_fusion.layerwise_blocks.#", block);
  add_module_rules(rules, "txtfusion.refiner_blocks.#", "text_fusion.refiner_blocks.#", block);
  return rules;
}

/// Gives a vector as a matrix of so many rows, and any other tensor as it is.
StoredTensor unflattened(const StoredTensor& tensor, int64_t rows) {
  if (tensor.shape.rank() != 1 || tensor.shape[0] == 0 || rows == 0 || tensor.shape[0] % rows != 0) return tensor;
  return tensor.with_values({rows, tensor.shape[0] / rows}, tensor.values());
}

/// Krea stores each block's six modulation vectors as one, and GGUF's converters drop the projector's single row.
void restore_rows(ComponentWeights& weights) {
  for (auto& [name, weight] : weights) {
    if (name.ends_with(".scale_shift_table")) {
      weight.base = StoredRows(unflattened(weight.base.tensor, name.starts_with("final_layer.") ? 2 : 6));
    } else if (name == "text_fusion.projector.weight") {
      weight.base = StoredRows(unflattened(weight.base.tensor, 1));
    }
  }
}

/// A full delta of a flat table is flat too.
void unflatten_delta(LoraUpdate& update, const ComponentWeight& target, const ComponentWeights& /*weights*/) {
  if (target.base.shape.rank() == 2) update.up = unflattened(update.up, target.base.shape[0]);
}

void infer_text_fusion(ConfigInference& config) {
  const int64_t layerwise = config.length("text_fusion.layerwise_blocks");
  const int64_t refiners = config.length("text_fusion.refiner_blocks");
  const int64_t width = config.in_features("txt_in.linear_1");
  config.set("text_hidden_dim", width);
  config.set("num_text_layers", config.in_features("text_fusion.projector"));
  config.set("num_layerwise_text_blocks", layerwise);
  config.set("num_refiner_text_blocks", refiners);
  if (layerwise + refiners == 0) return;
  const std::string block = layerwise > 0 ? "text_fusion.layerwise_blocks.0" : "text_fusion.refiner_blocks.0";
  const int64_t head = config.out_features(block + ".attn.norm_q");
  config.set("text_num_attention_heads", width / head);
  config.set("text_num_key_value_heads", config.out_features(block + ".attn.to_k") / head);
  config.set("text_intermediate_size", config.out_features(block + ".ff.up"));
}

void infer_transformer_config(ConfigInference& config) {
  const std::string attention = "transformer_blocks.0.attn";
  config.set("_class_name", "Krea2Transformer2DModel");
  config.set_heads_of(attention);
  config.set("num_key_value_heads",
             config.out_features(attention + ".to_k") / config.out_features(attention + ".norm_q"));
  config.set("intermediate_size", config.out_features("transformer_blocks.0.ff.up"));
  config.set("num_layers", config.length("transformer_blocks"));
  config.set("in_channels", config.in_features("img_in"));
  config.set("timestep_embed_dim", config.in_features("time_embed.linear_1"));
  infer_text_fusion(config);
}

const Architecture& transformer_architecture() {
  static const Architecture transformer{
      .description = "a Krea 2 transformer",
      .class_names = {"Krea2Transformer2DModel"},
      .layouts = {{"text_fusion.projector.weight"}, {"txtfusion.projector.weight", krea_rules}},
      .infer_config = infer_transformer_config,
      .restore_shapes = restore_rows,
      .adapt_lora = unflatten_delta};
  return transformer;
}

Variant variant_of(const Config& transformer, bool /*has_transformer_2*/) {
  const bool is_turbo = is_named(transformer, {"turbo"});
  const std::string name = is_turbo ? "Krea-2-Turbo" : "Krea-2-Raw";
  Json index = Json::parse(R"({"_class_name": "Krea2Pipeline",
                              "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
                              "text_encoder": ["transformers", "Qwen3VLModel"],
                              "tokenizer": ["transformers", "Qwen2Tokenizer"],
                              "transformer": ["diffusers", "Krea2Transformer2DModel"],
                              "vae": ["diffusers", "AutoencoderKLQwenImage"]})");
  index["is_distilled"] = is_turbo;
  const auto suits = [=](const ModelFiles& folder) { return folder.index().flag("is_distilled", false) == is_turbo; };
  return {.name = name,
          .repository = "krea/" + name,
          .index = index,
          .scheduler = {{"_class_name", "FlowMatchEulerDiscreteScheduler"},
                        {"use_dynamic_shifting", true},
                        {"max_image_seq_len", 6400}},
          .guess = {{evidence_of(transformer, {"turbo", "raw"}), suits}}};
}

}  // namespace

CheckpointTables checkpoint_tables() {
  return {.components = {{.name = "transformer", .architecture = &transformer_architecture()},
                         {.name = "vae", .architecture = &vae::causal::architecture(vae::causal::Kind::qwen_image)},
                         {.name = "text_encoder",
                          .architecture = &qwen::architecture(),
                          .default_config = std::string(qwen::qwen3_vl_4b_config),
                          .comfyui_name = "qwen3vl_4b"}},
          .lora_markers = {"attn_wq", "attn_to_gate", "txtfusion", "text_fusion"},
          .variant = variant_of,
          .licences = {{"Krea-2",
                        "the Krea 2 Community License, which allows commercial use only below $1 million of revenue, "
                        "and requires a deployment to filter content"}}};
}

}  // namespace upslope::krea2
