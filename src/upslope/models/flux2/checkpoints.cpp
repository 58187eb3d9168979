#include "upslope/models/flux2/checkpoints.h"

#include "upslope/core/error.h"
#include "upslope/io/layouts/config_inference.h"
#include "upslope/io/layouts/variant.h"
#include "upslope/io/model_files.h"
#include "upslope/models/encoders/qwen/checkpoints.h"
#include "upslope/models/encoders/qwen/config.h"
#include "upslope/models/mmdit/bfl_names.h"
#include "upslope/models/vae/checkpoints.h"

namespace upslope::flux2 {
namespace {

constexpr const char* dev_refusal =
    "FLUX.2-dev, whose Mistral text encoder Upslope does not have. Use FLUX.2 klein, such as "
    "black-forest-labs/FLUX.2-klein-4B";

/// The names that diffusers gives to its projections once it has fused them.
RenameRules fused_rules(const Names& /*names*/) {
  return {{"transformer_blocks.#.attn.to_qkv", "transformer_blocks.#.attn.to_{q,k,v}"},
          {"transformer_blocks.#.attn.to_added_qkv", "transformer_blocks.#.attn.add_{q,k,v}_proj"}};
}

RenameRules bfl_rules(const Names& /*names*/) {
  RenameRules rules{{"double_stream_modulation_img.lin", "double_stream_modulation_img.linear"},
                    {"double_stream_modulation_txt.lin", "double_stream_modulation_txt.linear"},
                    {"single_stream_modulation.lin", "single_stream_modulation.linear"},
                    {"single_blocks.#.linear1", "single_transformer_blocks.#.attn.to_qkv_mlp_proj"},
                    {"single_blocks.#.linear2", "single_transformer_blocks.#.attn.to_out"}};
  add_module_rules(rules, "double_blocks.#", "transformer_blocks.#",
                   {{"img_mlp.0", "ff.linear_in"},
                    {"img_mlp.2", "ff.linear_out"},
                    {"txt_mlp.0", "ff_context.linear_in"},
                    {"txt_mlp.2", "ff_context.linear_out"}});
  mmdit::add_bfl_rules(rules, "time_guidance_embed");
  return rules;
}

void infer_transformer_config(ConfigInference& config) {
  const int64_t width = config.out_features("x_embedder");
  const int64_t channels = config.in_features("x_embedder");
  const int64_t text_dim = config.in_features("context_embedder");
  const bool has_guidance = config.has("time_guidance_embed.guidance_embedder");
  require_input(!has_guidance || text_dim != 15360, "{} is {}", config.file(), dev_refusal);
  config.set("_class_name", "Flux2Transformer2DModel");
  config.set_heads_of("transformer_blocks.0.attn");
  config.set("in_channels", channels);
  config.set_or_null("out_channels", config.out_features("proj_out") != channels, config.out_features("proj_out"));
  config.set("num_layers", config.length("transformer_blocks"));
  config.set("num_single_layers", config.length("single_transformer_blocks"));
  config.set("joint_attention_dim", text_dim);
  config.set("timestep_guidance_channels", config.in_features("time_guidance_embed.timestep_embedder.linear_1"));
  config.set("guidance_embeds", has_guidance);
  // The SwiGLU's width is the product rounded down, so the ratio aims half a channel above it.
  const int64_t hidden = config.in_features("transformer_blocks.0.ff.linear_out");
  if (static_cast<int64_t>(static_cast<double>(width) * config.given().positive("mlp_ratio", 3)) != hidden) {
    config.set("mlp_ratio", (static_cast<double>(hidden) + 0.5) / static_cast<double>(width));
  }
}

const Architecture& transformer_architecture() {
  static const Architecture transformer{
      .description = "a FLUX.2 transformer",
      .class_names = {"Flux2Transformer2DModel"},
      .layouts = {{"single_stream_modulation.linear.weight", fused_rules},
                  {"single_stream_modulation.lin.weight", bfl_rules}},
      .infer_config = infer_transformer_config,
      .fused_layers = {{"single_transformer_blocks.#.attn.to_qkv_mlp_proj",
                        "single_transformer_blocks.#.{attn.to_q,attn.to_k,attn.to_v,proj_mlp}"}}};
  return transformer;
}

/// The size is that of the text encoder whose three hidden states the transformer reads.
Variant variant_of(const Config& transformer, bool /*has_transformer_2*/) {
  require_input(!transformer.flag("guidance_embeds", true) || !is_named(transformer, {"flux2dev"}), "{} is {}",
                transformer.origin(), dev_refusal);
  const bool is_distilled = !is_named(transformer, {"base"});
  const bool is_9b = transformer.size("joint_attention_dim", 0) == int64_t{3} * 4096;
  const std::string name = fmt::format("FLUX.2-klein-{}{}B", is_distilled ? "" : "base-", is_9b ? 9 : 4);
  Json index = Json::parse(R"({"_class_name": "Flux2KleinPipeline",
                              "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
                              "text_encoder": ["transformers", "Qwen3ForCausalLM"],
                              "tokenizer": ["transformers", "Qwen2Tokenizer"],
                              "transformer": ["diffusers", "Flux2Transformer2DModel"],
                              "vae": ["diffusers", "AutoencoderKLFlux2"]})");
  index["is_distilled"] = is_distilled;
  const auto suits = [=](const ModelFiles& folder) {
    return folder.index().flag("is_distilled", false) == is_distilled;
  };
  return {
      .name = name,
      .repository = "black-forest-labs/" + name,
      .index = index,
      .scheduler = {{"_class_name", "FlowMatchEulerDiscreteScheduler"}, {"shift", 3.0}, {"use_dynamic_shifting", true}},
      .guess = {{evidence_of(transformer, {"base", "klein", "distill"}), suits}}};
}

}  // namespace

CheckpointTables checkpoint_tables() {
  const std::string non_commercial = "the FLUX Non-Commercial License, which forbids commercial use";
  return {.components = {{.name = "transformer", .architecture = &transformer_architecture()},
                         {.name = "vae", .architecture = &vae::flux2_architecture()},
                         {.name = "text_encoder",
                          .architecture = &qwen::architecture(),
                          .default_config = std::string(qwen::qwen3_4b_config),
                          .comfyui_name = "qwen3_4b"}},
          .lora_markers = {"double_blocks", "single_blocks", "single_transformer_blocks", "stream_modulation",
                           "to_qkv_mlp_proj", "ff_linear_in"},
          .variant = variant_of,
          .licences = {{"FLUX.2-klein-9B", non_commercial},
                       {"FLUX.2-klein-base-9B", non_commercial},
                       {"FLUX.2-dev", non_commercial}},
          .unsupported = {{"Flux2Pipeline", dev_refusal}}};
}

}  // namespace upslope::flux2
