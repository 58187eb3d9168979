#include "upslope/models/flux/checkpoints.h"

#include <algorithm>
#include <cctype>

#include "upslope/io/layouts/config_inference.h"
#include "upslope/io/layouts/variant.h"
#include "upslope/io/lora/lora_file.h"
#include "upslope/io/model_files.h"
#include "upslope/models/encoders/clip/checkpoints.h"
#include "upslope/models/encoders/t5/checkpoints.h"
#include "upslope/models/flux/transformer.h"
#include "upslope/models/mmdit/bfl_names.h"
#include "upslope/models/vae/checkpoints.h"

namespace upslope::flux {
namespace {

/// Black Forest Labs' names, and those of XLabs' LoRAs, which name the attention processors.
RenameRules bfl_rules(const Names& /*names*/) {
  RenameRules rules{{"vector_in.in_layer", "time_text_embed.text_embedder.linear_1"},
                    {"vector_in.out_layer", "time_text_embed.text_embedder.linear_2"}};
  mmdit::add_bfl_rules(rules, "time_text_embed");
  add_module_rules(rules, "double_blocks.#", "transformer_blocks.#",
                   {
                       {"img_mod.lin", "norm1.linear"},
                       {"img_mlp.0", "ff.net.0.proj"},
                       {"img_mlp.2", "ff.net.2"},
                       {"txt_mod.lin", "norm1_context.linear"},
                       {"txt_mlp.0", "ff_context.net.0.proj"},
                       {"txt_mlp.2", "ff_context.net.2"},
                       {"processor.qkv_lora1", "attn.to_{q,k,v}"},
                       {"processor.proj_lora1", "attn.to_out.0"},
                       {"processor.qkv_lora2", "attn.add_{q,k,v}_proj"},
                       {"processor.proj_lora2", "attn.to_add_out"},
                   });
  add_module_rules(rules, "single_blocks.#", "single_transformer_blocks.#",
                   {
                       {"modulation.lin", "norm.linear"},
                       {"linear1", "{attn.to_q,attn.to_k,attn.to_v,proj_mlp}"},
                       {"linear2", "proj_out"},
                       {"processor.qkv_lora", "attn.to_{q,k,v}"},
                       {"processor.proj_lora", "proj_out"},
                   });
  return rules;
}

/// Kontext has the weight names and shapes of dev, so only a file's name shows which of them it holds.
bool is_named_kontext(const std::filesystem::path& file) {
  std::string name = file.filename();
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return name.find("kontext") != std::string::npos;
}

void infer_transformer_config(ConfigInference& config) {
  const int64_t channels = config.in_features("x_embedder");
  config.set("_class_name", "FluxTransformer2DModel");
  config.set_heads_of("transformer_blocks.0.attn");
  config.set("in_channels", channels);
  config.set_or_null("out_channels", config.out_features("proj_out") != channels, config.out_features("proj_out"));
  config.set("num_layers", config.length("transformer_blocks"));
  config.set("num_single_layers", config.length("single_transformer_blocks"));
  config.set("joint_attention_dim", config.in_features("context_embedder"));
  config.set("pooled_projection_dim", config.in_features("time_text_embed.text_embedder.linear_1"));
  config.set("guidance_embeds", config.has("time_text_embed.guidance_embedder"));
  if (is_named_kontext(config.file())) config.set("is_kontext", true);
}

/// A LoRA for dev's x_embedder applies to Fill's noisy channels, which come first. As in diffusers, it is padded with
/// zeros for the others.
void pad_input_channels(LoraUpdate& update, const ComponentWeight& target, const ComponentWeights& weights) {
  const auto embedder = weights.find("x_embedder.weight");
  const auto head = weights.find("proj_out.weight");
  if (embedder == weights.end() || &embedder->second != &target || head == weights.end()) return;
  StoredTensor& narrow = update.down ? *update.down : update.up;
  const Shape& outputs = head->second.base.shape;
  const bool is_additive = !update.replaces && !update.second && !update.magnitudes;
  if (!is_additive || narrow.shape.rank() != 2 || target.base.shape.rank() != 2 || outputs.rank() != 2) return;
  const int64_t noisy = narrow.shape[1];
  const int64_t inputs = target.base.shape[1];
  if (noisy != outputs[0] || noisy >= inputs) return;
  const std::vector<float> values = narrow.values();
  std::vector<float> padded(narrow.shape[0] * inputs);
  for (int64_t i = 0; i < std::ssize(values); ++i) padded[(i / noisy * inputs) + (i % noisy)] = values[i];
  narrow = narrow.with_values(narrow.shape.with(1, inputs), std::move(padded));
}

const Architecture& transformer_architecture() {
  static const Architecture transformer{
      .description = "a FLUX.1 transformer",
      .class_names = {"FluxTransformer2DModel"},
      .layouts = {{"single_transformer_blocks.0.proj_mlp.weight"}, {"double_blocks.0.img_mod.lin.weight", bfl_rules}},
      .infer_config = infer_transformer_config,
      .optional_modules = {"guidance_embedder"},
      .adapt_lora = pad_input_channels};
  return transformer;
}

/// FLUX.1 does not use CLIP's text projection.
void drop_text_projection(ComponentWeights& weights, const std::filesystem::path& /*path*/) {
  weights.erase("text_projection.weight");
}

Variant text_to_image(bool is_dev) {
  const std::string name = is_dev ? "FLUX.1-dev" : "FLUX.1-schnell";
  return {.name = name,
          .repository = "black-forest-labs/" + name,
          .index = Json::parse(R"({"_class_name": "FluxPipeline",
                                   "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
                                   "text_encoder": ["transformers", "CLIPTextModel"],
                                   "text_encoder_2": ["transformers", "T5EncoderModel"],
                                   "tokenizer": ["transformers", "CLIPTokenizer"],
                                   "tokenizer_2": ["transformers", "T5TokenizerFast"],
                                   "transformer": ["diffusers", "FluxTransformer2DModel"],
                                   "vae": ["diffusers", "AutoencoderKL"]})"),
          .scheduler = {{"_class_name", "FlowMatchEulerDiscreteScheduler"},
                        {"num_train_timesteps", 1000},
                        {"shift", is_dev ? 3.0 : 1.0},
                        {"use_dynamic_shifting", is_dev}}};
}

Variant variant_of(const Config& transformer, bool /*has_transformer_2*/) {
  const int64_t inputs = transformer.size("in_channels", 64);
  Variant variant = text_to_image(transformer.flag("guidance_embeds", false));
  // Canny and Depth have twice as many inputs as outputs, and Fill has those of its mask too.
  if (inputs > 2 * transformer.size("out_channels", inputs)) {
    variant.name = "FLUX.1-Fill-dev";
    variant.repository = "black-forest-labs/FLUX.1-Fill-dev";
    variant.index["_class_name"] = "FluxFillPipeline";
  } else if (transformer.flag("is_kontext", false)) {
    // The name stays dev's, since the config in Kontext's own folder reads as dev's.
    variant.repository = "black-forest-labs/FLUX.1-Kontext-dev";
    variant.index["_class_name"] = "FluxKontextPipeline";
  }
  return variant;
}

bool has_fill_channels(int64_t in_channels, int64_t out_channels) {
  return in_channels == fill_channels(out_channels, 8);
}

/// Makes the pipeline's class agree with the transformer that it now has. A transformer that reads as dev may be
/// Kontext's, so it leaves a Kontext folder as it is.
Config index_for_transformer(const ModelFiles& files, bool /*vae_is_new*/, bool variant_is_new) {
  Config given = files.index();
  if (!files.has("transformer")) return given;
  const Json pipeline = variant_of(files.config("transformer"), false).index["_class_name"];
  const bool was_fill = given.text("_class_name", "") == "FluxFillPipeline";
  if (pipeline == "FluxPipeline" && !was_fill && !variant_is_new) return given;
  Json index = given.json();
  index["_class_name"] = pipeline;
  return {index, given.origin()};
}

/// Dev's scheduler shifts dynamically, and schnell's does not.
bool scheduler_suits(const Config& scheduler, const Variant& variant) {
  return scheduler.flag("use_dynamic_shifting", false) ==
         variant.scheduler_config().flag("use_dynamic_shifting", false);
}

}  // namespace

CheckpointTables checkpoint_tables() {
  const std::string non_commercial = "the FLUX.1 [dev] Non-Commercial License, which forbids commercial use";
  return {.components = {{.name = "transformer", .architecture = &transformer_architecture()},
                         {.name = "vae",
                          .architecture = &vae::architecture(),
                          .default_config = R"({"scaling_factor": 0.3611, "shift_factor": 0.1159})"},
                         {.name = "text_encoder",
                          .architecture = &clip::text_architecture(),
                          .default_config = R"({"eos_token_id": 2})",
                          .comfyui_name = "clip_l",
                          .adjust_weights = drop_text_projection},
                         {.name = "text_encoder_2",
                          .architecture = &t5::architecture(),
                          .default_config = R"({"model_type": "t5"})",
                          .comfyui_name = "t5xxl"}},
          .lora_aliases = {{"clip_l", "text_encoder"}, {"t5xxl", "text_encoder_2"}, {"te3", "text_encoder_2"}},
          .lora_markers = {"double_blocks", "single_blocks", "single_transformer_blocks", "img_mod_lin", "proj_mlp",
                           "ff_context_net"},
          .variant = variant_of,
          .supports_channels = has_fill_channels,
          .scheduler_suits = scheduler_suits,
          .update_index = index_for_transformer,
          .licences = {{"FLUX.1-dev", non_commercial},
                       {"FLUX.1-Kontext-dev", non_commercial},
                       {"FLUX.1-Fill-dev", non_commercial},
                       {"FLUX.1-Krea-dev", non_commercial}}};
}

}  // namespace upslope::flux
