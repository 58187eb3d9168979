#include "upslope/models/z_image/checkpoints.h"

#include "upslope/core/error.h"
#include "upslope/io/layouts/config_inference.h"
#include "upslope/io/layouts/variant.h"
#include "upslope/io/model_files.h"
#include "upslope/models/encoders/qwen/checkpoints.h"
#include "upslope/models/encoders/qwen/config.h"
#include "upslope/models/vae/checkpoints.h"

namespace upslope::z_image {
namespace {

/// ComfyUI's names. The other names of a block are diffusers' too, so the rules leave diffusers' files as they are.
RenameRules comfyui_rules(const Names& /*names*/) {
  RenameRules rules{{"x_embedder", "all_x_embedder.2-1"},
                    {"final_layer.linear", "all_final_layer.2-1.linear"},
                    {"final_layer.adaLN_modulation.1", "all_final_layer.2-1.adaLN_modulation.1"},
                    {"norm_final", ""}};
  for (const char* block : {"layers.#", "noise_refiner.#", "context_refiner.#"}) {
    add_module_rules(rules, block, block,
                     {{"attention.qkv", "attention.to_{q,k,v}"},
                      {"attention.to_qkv", "attention.to_{q,k,v}"},
                      {"attention.out", "attention.to_out.0"},
                      {"attention.q_norm", "attention.norm_q"},
                      {"attention.k_norm", "attention.norm_k"},
                      {"feed_forward.w13", "feed_forward.{w1,w3}"}});
  }
  return rules;
}

void infer_transformer_config(ConfigInference& config) {
  const Config& given = config.given();
  const std::string norm = "layers.0.attention.norm_q";
  const int64_t width = config.out_features("all_x_embedder.2-1");
  const int64_t given_head = given.size("dim", 3840) / given.size("n_heads", 30);
  const int64_t head = config.has(norm)
                           ? config.head_dim(width, {config.out_features(norm)})
                           : config.head_dim(width, {given_head, 128, given.size("attention_head_dim", 0)});
  config.set("_class_name", "ZImageTransformer2DModel");
  if (head != given_head) config.erase("axes_dims");
  config.set("dim", width);
  config.set("n_heads", width / head);
  config.set("qk_norm", config.has(norm));
  config.set("n_layers", config.length("layers"));
  config.set("n_refiner_layers", config.length("noise_refiner"));
  config.set("in_channels", config.in_features("all_x_embedder.2-1") / 4);
  config.set("cap_feat_dim", config.in_features("cap_embedder.1"));
}

void require_plain_transformer(const Names& names, const std::string& origin) {
  require_input(!any_starts_with(names, "siglip_") && !any_starts_with(names, "control_"),
                "{} is Z-Image Omni or has a ControlNet, which Upslope cannot run. Use Z-Image or Z-Image-Turbo",
                origin);
}

const Architecture& transformer_architecture() {
  static const Architecture transformer{.description = "a Z-Image transformer",
                                        .class_names = {"ZImageTransformer2DModel"},
                                        .layouts = {{"cap_pad_token", comfyui_rules}},
                                        .infer_config = infer_transformer_config,
                                        .require_supported = require_plain_transformer};
  return transformer;
}

/// Turbo differs from the base model only in its scheduler's shift. Most fine-tunes are of Turbo.
Variant variant_of(const Config& transformer, bool /*has_transformer_2*/) {
  const bool is_turbo = !is_named(transformer, {"deturbo", "dedistill"}) &&
                        (is_named(transformer, {"turbo"}) || !is_named(transformer, {"zimage", "base"}));
  const std::string name = is_turbo ? "Z-Image-Turbo" : "Z-Image";
  const auto suits = [=](const ModelFiles& folder) {
    return (folder.config("scheduler").number("shift", 1) == 3) == is_turbo;
  };
  return {.name = name,
          .repository = "Tongyi-MAI/" + name,
          .index = Json::parse(R"({"_class_name": "ZImagePipeline",
                              "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
                              "text_encoder": ["transformers", "Qwen3Model"],
                              "tokenizer": ["transformers", "Qwen2Tokenizer"],
                              "transformer": ["diffusers", "ZImageTransformer2DModel"],
                              "vae": ["diffusers", "AutoencoderKL"]})"),
          .scheduler = {{"_class_name", "FlowMatchEulerDiscreteScheduler"}, {"shift", is_turbo ? 3.0 : 6.0}},
          .guess = {{evidence_of(transformer, {"turbo", "dedistill", "zimage", "base"}), suits}}};
}

}  // namespace

CheckpointTables checkpoint_tables() {
  return {.components = {{.name = "transformer", .architecture = &transformer_architecture()},
                         {.name = "vae",
                          .architecture = &vae::architecture(),
                          .default_config = R"({"scaling_factor": 0.3611, "shift_factor": 0.1159})"},
                         {.name = "text_encoder",
                          .architecture = &qwen::architecture(),
                          .default_config = std::string(qwen::qwen3_4b_config),
                          .comfyui_name = "qwen3_4b"}},
          .lora_markers = {"attention_to_", "attention_qkv", "feed_forward_w", "noise_refiner"},
          .variant = variant_of};
}

}  // namespace upslope::z_image
