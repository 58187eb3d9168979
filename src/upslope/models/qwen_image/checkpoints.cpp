#include "upslope/models/qwen_image/checkpoints.h"

#include "upslope/core/error.h"
#include "upslope/io/layouts/config_inference.h"
#include "upslope/io/layouts/variant.h"
#include "upslope/io/model_files.h"
#include "upslope/models/encoders/qwen/checkpoints.h"
#include "upslope/models/encoders/qwen/config.h"
#include "upslope/models/encoders/qwen/mmproj.h"
#include "upslope/models/vae/causal/checkpoints.h"

namespace upslope::qwen_image {
namespace {

/// Single files have diffusers' names, but some LoRAs are trained on fused projections.
RenameRules fused_rules(const Names& /*names*/) {
  RenameRules rules;
  add_module_rules(
      rules, "transformer_blocks.#.attn", "transformer_blocks.#.attn",
      {{"to_qkv", "to_{q,k,v}"}, {"to_added_qkv", "add_{q,k,v}_proj"}, {"add_qkv_proj", "add_{q,k,v}_proj"}});
  return rules;
}

void infer_transformer_config(ConfigInference& config) {
  const int64_t side = config.given().size("patch_size", 2);
  config.set("_class_name", "QwenImageTransformer2DModel");
  config.set_heads_of("transformer_blocks.0.attn");
  config.set("num_layers", config.length("transformer_blocks"));
  config.set("in_channels", config.in_features("img_in"));
  config.set("out_channels", config.out_features("proj_out") / (side * side));
  config.set("joint_attention_dim", config.in_features("txt_in"));
  if (config.has_marker("__index_timestep_zero__")) config.set("zero_cond_t", true);
}

void require_no_layers(const Names& names, const std::string& origin) {
  require_input(!any_starts_with(names, "time_text_embed.addition_t_embedding."),
                "{} is Qwen-Image-Layered, which Upslope cannot run. Use Qwen-Image or Qwen-Image-Edit", origin);
}

const Architecture& transformer_architecture() {
  static const Architecture transformer{.description = "a Qwen-Image transformer",
                                        .class_names = {"QwenImageTransformer2DModel"},
                                        .layouts = {{"transformer_blocks.0.txt_mod.1.weight", fused_rules}},
                                        .infer_config = infer_transformer_config,
                                        .require_supported = require_no_layers};
  return transformer;
}

bool has_patch_channels(int64_t in_channels, int64_t out_channels) { return in_channels == 4 * out_channels; }

/// All four models have the same tensors. Only Edit-2511's files have a marker, and some converters lose it.
Variant variant_of(const Config& transformer, bool /*has_transformer_2*/) {
  const bool is_marked = transformer.flag("zero_cond_t", false);
  const bool is_2511 = is_marked || is_named(transformer, {"2511"});
  std::string name = "Qwen-Image";
  std::string pipeline = "QwenImagePipeline";
  if (is_2511 || is_named(transformer, {"2509", "editplus"})) {
    name += is_2511 ? "-Edit-2511" : "-Edit-2509";
    pipeline = "QwenImageEditPlusPipeline";
  } else if (is_named(transformer, {"edit"}) && !is_named(transformer, {"edition"})) {
    name += "-Edit";
    pipeline = "QwenImageEditPipeline";
  }
  Json index = Json::parse(R"({"scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
                              "text_encoder": ["transformers", "Qwen2_5_VLForConditionalGeneration"],
                              "tokenizer": ["transformers", "Qwen2Tokenizer"],
                              "transformer": ["diffusers", "QwenImageTransformer2DModel"],
                              "vae": ["diffusers", "AutoencoderKLQwenImage"]})");
  index["_class_name"] = pipeline;
  if (pipeline != "QwenImagePipeline") index["processor"] = {"transformers", "Qwen2VLProcessor"};
  const auto suits = [=](const ModelFiles& folder) {
    return folder.index().text("_class_name", "") == pipeline &&
           folder.config("transformer").flag("zero_cond_t", false) == is_2511;
  };
  const auto evidence =
      is_marked ? Variant::Guess::Evidence::marker : evidence_of(transformer, {"2511", "2509", "edit", "qwenimage"});
  return {.name = name,
          .repository = "Qwen/" + name,
          .index = index,
          .scheduler = {{"_class_name", "FlowMatchEulerDiscreteScheduler"},
                        {"use_dynamic_shifting", true},
                        {"max_image_seq_len", 8192},
                        {"max_shift", 0.9},
                        {"shift_terminal", 0.02}},
          .transformer = is_2511 ? Json{{"zero_cond_t", true}} : Json::object(),
          .guess = {{evidence, suits}}};
}

}  // namespace

CheckpointTables checkpoint_tables() {
  return {.components = {{.name = "transformer", .architecture = &transformer_architecture()},
                         {.name = "vae", .architecture = &vae::causal::architecture(vae::causal::Kind::qwen_image)},
                         {.name = "text_encoder",
                          .architecture = &qwen::architecture(),
                          .default_config = std::string(qwen::qwen2_5_vl_7b_config),
                          .comfyui_name = "qwen25_7b",
                          .adjust_weights = qwen::add_mmproj}},
          .lora_markers = {"img_mlp_net", "txt_mlp_net", "img_mod_1"},
          .variant = variant_of,
          .supports_channels = has_patch_channels};
}

}  // namespace upslope::qwen_image
