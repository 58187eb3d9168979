#include "upslope/models/qwen_image21/checkpoints.h"

#include "upslope/io/layouts/config_inference.h"
#include "upslope/io/layouts/variant.h"
#include "upslope/io/model_files.h"
#include "upslope/models/encoders/qwen/checkpoints.h"
#include "upslope/models/encoders/qwen/config.h"
#include "upslope/models/encoders/qwen/mmproj.h"
#include "upslope/models/vae/causal/checkpoints.h"

namespace upslope::qwen_image21 {
namespace {

/// ComfyUI's files have diffusers' names, but stack the SwiGLU's gate above its other half.
RenameRules fused_rules(const Names& /*names*/) {
  return {{"transformer_blocks.#.img_mlp.gate_up", "transformer_blocks.#.img_mlp.{gate_layer,proj}"},
          {"transformer_blocks.#.attn.to_qkv", "transformer_blocks.#.attn.to_{q,k,v}"}};
}

void infer_transformer_config(ConfigInference& config) {
  config.set("_class_name", "QwenImage21Transformer2DModel");
  config.set_heads_of("transformer_blocks.0.attn");
  config.set("num_layers", config.length("transformer_blocks"));
  config.set("in_channels", config.in_features("img_in"));
  config.set("out_channels", config.out_features("proj_out"));
  config.set("context_in_dim", config.in_features("txt_in.in_layer"));
  config.set("mlp_ratio", config.in_features("transformer_blocks.0.img_mlp.out") / config.out_features("img_in"));
}

const Architecture& transformer_architecture() {
  static const Architecture transformer{.description = "a Qwen-Image-2.1 transformer",
                                        .class_names = {"QwenImage21Transformer2DModel"},
                                        .layouts = {{"txt_in.text_norm.weight", fused_rules}},
                                        .infer_config = infer_transformer_config};
  return transformer;
}

/// Turbo has the same tensors, and takes its sigmas as they are.
Variant variant_of(const Config& transformer, bool /*has_transformer_2*/) {
  const bool is_turbo = is_named(transformer, {"turbo"});
  const std::string name = is_turbo ? "Qwen-Image-2.1-Turbo" : "Qwen-Image-2.1";
  Json index = Json::parse(R"({"_class_name": "QwenImage21Pipeline",
                              "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
                              "text_encoder": ["transformers", "Qwen3VLForConditionalGeneration"],
                              "processor": ["transformers", "Qwen3VLProcessor"],
                              "transformer": ["diffusers", "QwenImage21Transformer2DModel"],
                              "vae": ["diffusers", "AutoencoderKLQwenImage21"]})");
  index["sample_sigmas"] =
      is_turbo ? Json{1.0, 0.978453, 0.95418, 0.926626, 0.89508, 0.845148, 0.704534, 0.414568} : Json();
  const auto suits = [=](const ModelFiles& folder) { return folder.index().has("sample_sigmas") == is_turbo; };
  return {.name = name,
          .repository = "Qwen/" + name,
          .index = index,
          .scheduler = {{"_class_name", "FlowMatchEulerDiscreteScheduler"},
                        {"use_dynamic_shifting", !is_turbo},
                        {"max_image_seq_len", 8192},
                        {"max_shift", 0.9},
                        {"shift_terminal", is_turbo ? Json() : Json(0.02)}},
          .guess = {{evidence_of(transformer, {"turbo", "qwenimage"}), suits}}};
}

}  // namespace

CheckpointTables checkpoint_tables() {
  return {.components = {{.name = "transformer", .architecture = &transformer_architecture()},
                         {.name = "vae", .architecture = &vae::causal::architecture(vae::causal::Kind::qwen_image21)},
                         {.name = "text_encoder",
                          .architecture = &qwen::architecture(),
                          .default_config = std::string(qwen::qwen3_vl_8b_config),
                          .comfyui_name = "qwen3vl_8b",
                          .adjust_weights = qwen::add_mmproj}},
          .lora_markers = {"img_mlp_gate", "img_mlp_proj", "img_mlp_out"},
          .variant = variant_of,
          .licences = {{"Qwen-Image-2.1", "the Qwen Research licence, which forbids commercial use"}}};
}

}  // namespace upslope::qwen_image21
