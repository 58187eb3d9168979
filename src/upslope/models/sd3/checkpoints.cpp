#include "upslope/models/sd3/checkpoints.h"

#include <fmt/format.h>

#include <algorithm>

#include "upslope/io/layouts/component_files.h"
#include "upslope/io/layouts/config_inference.h"
#include "upslope/io/layouts/variant.h"
#include "upslope/models/encoders/clip/checkpoints.h"
#include "upslope/models/encoders/t5/checkpoints.h"
#include "upslope/models/vae/checkpoints.h"

namespace upslope::sd3 {
namespace {

/// Stability's names. The final modulation, and that of the last block's text, have the shift before the scale, where
/// diffusers has the scale first.
RenameRules stability_rules(const Names& names) {
  const int64_t last =
      std::max(module_list_length(names, "joint_blocks"), module_list_length(names, "transformer_blocks")) - 1;
  RenameRules rules{
      {"pos_embed", "pos_embed.pos_embed"},
      {"x_embedder.proj", "pos_embed.proj"},
      {"final_layer.linear", "proj_out"},
      {"final_layer.adaLN_modulation.1", "norm_out.linear", RenameRule::Change::swap_halves},
      {fmt::format("joint_blocks.{}.context_block.adaLN_modulation.1", last),
       fmt::format("transformer_blocks.{}.norm1_context.linear", last), RenameRule::Change::swap_halves},
  };
  const RenameRules embedder{{"mlp.0", "linear_1"}, {"mlp.2", "linear_2"}};
  add_module_rules(rules, "t_embedder", "time_text_embed.timestep_embedder", embedder);
  add_module_rules(rules, "y_embedder", "time_text_embed.text_embedder", embedder);

  const RenameRules attention{{"qkv", "to_{q,k,v}"}, {"proj", "to_out.0"}, {"ln_q", "norm_q"}, {"ln_k", "norm_k"}};
  add_module_rules(rules, "joint_blocks.#.x_block.attn", "transformer_blocks.#.attn", attention);
  add_module_rules(rules, "joint_blocks.#.x_block.attn2", "transformer_blocks.#.attn2", attention);
  add_module_rules(rules, "joint_blocks.#", "transformer_blocks.#",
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

void infer_transformer_config(ConfigInference& config) {
  const Shape patch = config.shape("pos_embed.proj.weight", 4);
  const std::string norm = "transformer_blocks.0.attn.norm_q";
  const int64_t layers = config.length("transformer_blocks");
  std::vector<int64_t> dual;
  for (int64_t i = 0; i < layers; ++i) {
    if (config.has(fmt::format("transformer_blocks.{}.attn2", i))) dual.push_back(i);
  }
  config.set("_class_name", "SD3Transformer2DModel");
  config.set_heads(patch[0],
                   {config.has(norm) ? config.out_features(norm) : config.given().size("attention_head_dim", 0), 64});
  config.set("patch_size", patch[2]);
  config.set("in_channels", patch[1]);
  config.set("out_channels", config.out_features("proj_out") / (patch[2] * patch[3]));
  config.set("pos_embed_max_size", square_side(config.shape("pos_embed.pos_embed").count() / patch[0]));
  config.set("num_layers", layers);
  config.set("dual_attention_layers", dual);
  config.set_or_null("qk_norm", config.has(norm), "rms_norm");
  config.set("joint_attention_dim", config.in_features("context_embedder"));
  config.set("caption_projection_dim", config.out_features("context_embedder"));
  config.set("pooled_projection_dim", config.in_features("time_text_embed.text_embedder.linear_1"));
}

const Architecture& transformer_architecture() {
  static const Architecture transformer{
      .description = "an SD3 transformer",
      .class_names = {"SD3Transformer2DModel"},
      .layouts = {{"pos_embed.proj.weight"}, {"joint_blocks.0.x_block.attn.qkv.weight", stability_rules}},
      .infer_config = infer_transformer_config,
      .optional_modules = {"norm_added_q", "norm_added_k"}};
  return transformer;
}

ComponentWeight identity_matrix(int64_t size) {
  std::vector<float> values(static_cast<size_t>(size * size));
  for (int64_t i = 0; i < size; ++i) values[i * (size + 1)] = 1;
  const Weight::Slice held = Weight({size, size}, std::move(values)).slices()[0];
  return {StoredRows({.dtype = "F32", .shape = {size, size}, .data = held.bytes.data(), .memory = held.memory})};
}

/// SD3 was trained without CLIP-L's text projection, so diffusers' folders hold the identity matrix there. A single
/// file may hold OpenAI's projection instead, or none.
void use_identity_projection(ComponentWeights& weights, const std::filesystem::path& path) {
  constexpr int64_t widest = 4096;
  const std::string name = "text_projection.weight";
  const auto norm = weights.find("text_model.final_layer_norm.weight");
  if (norm == weights.end()) return;
  const int64_t width = std::min(norm->second.base.shape.count(), widest);
  // A projection that changes the width is not OpenAI's, and the transformer's input depends on it.
  const auto own = weights.find(name);
  if (own == weights.end() || (is_single_file(path) && own->second.base.fits({width, width}))) {
    weights.insert_or_assign(name, identity_matrix(width));
  }
}

/// All the published models have the same scheduler, so they share one name.
Variant variant_of(const Config& transformer, bool /*has_transformer_2*/) {
  std::string repository = "stabilityai/stable-diffusion-3-medium-diffusers";
  if (transformer.has("qk_norm")) repository = "stabilityai/stable-diffusion-3.5-large";
  if (!transformer.indices("dual_attention_layers").empty()) repository = "stabilityai/stable-diffusion-3.5-medium";
  return {.name = "SD3",
          .repository = repository,
          .index = Json::parse(R"({"_class_name": "StableDiffusion3Pipeline",
                                   "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
                                   "text_encoder": ["transformers", "CLIPTextModelWithProjection"],
                                   "text_encoder_2": ["transformers", "CLIPTextModelWithProjection"],
                                   "text_encoder_3": ["transformers", "T5EncoderModel"],
                                   "tokenizer": ["transformers", "CLIPTokenizer"],
                                   "tokenizer_2": ["transformers", "CLIPTokenizer"],
                                   "tokenizer_3": ["transformers", "T5TokenizerFast"],
                                   "transformer": ["diffusers", "SD3Transformer2DModel"],
                                   "vae": ["diffusers", "AutoencoderKL"]})"),
          .scheduler = {{"_class_name", "FlowMatchEulerDiscreteScheduler"},
                        {"num_train_timesteps", 1000},
                        {"shift", 3.0},
                        {"use_dynamic_shifting", false}}};
}

}  // namespace

CheckpointTables checkpoint_tables() {
  return {.components = {{.name = "transformer", .architecture = &transformer_architecture()},
                         {.name = "vae",
                          .architecture = &vae::architecture(),
                          .default_config = R"({"scaling_factor": 1.5305, "shift_factor": 0.0609})"},
                         {.name = "text_encoder",
                          .architecture = &clip::text_architecture(),
                          .default_config = R"({"eos_token_id": 2})",
                          .comfyui_name = "clip_l",
                          .adjust_weights = use_identity_projection},
                         {.name = "text_encoder_2",
                          .architecture = &clip::text_architecture(),
                          .default_config = R"({"eos_token_id": 2})",
                          .comfyui_name = "clip_g",
                          .pad_token = "!"},
                         {.name = "text_encoder_3",
                          .architecture = &t5::architecture(),
                          .default_config = R"({"model_type": "t5"})",
                          .comfyui_name = "t5xxl"}},
          .lora_aliases = {{"clip_l", "text_encoder"}, {"clip_g", "text_encoder_2"}, {"t5xxl", "text_encoder_3"}},
          .lora_markers = {"joint_blocks", "ff_context_net"},
          .variant = variant_of,
          .licences = {{"stable-diffusion-3",
                        "the Stability AI Community License, which limits commercial use to those with an annual "
                        "revenue under $1 million"}}};
}

}  // namespace upslope::sd3
