#include "upslope/models/wan/architectures.h"

#include <algorithm>

#include "upslope/core/error.h"
#include "upslope/io/layouts/config_inference.h"
#include "upslope/io/lora/lora_file.h"
#include "upslope/models/wan/original_repository.h"

namespace upslope::wan {
namespace {

RenameRules original_transformer_rules(const Names& /*names*/) {
  const RenameRules attention{{"q", "to_q"},           {"k", "to_k"},           {"v", "to_v"},
                              {"o", "to_out.0"},       {"norm_q", "norm_q"},    {"norm_k", "norm_k"},
                              {"k_img", "add_k_proj"}, {"v_img", "add_v_proj"}, {"norm_k_img", "norm_added_k"}};
  RenameRules rules{
      {"head.head", "proj_out"},
      {"head.modulation", "scale_shift_table"},
      {"time_embedding.0", "condition_embedder.time_embedder.linear_1"},
      {"time_embedding.2", "condition_embedder.time_embedder.linear_2"},
      {"text_embedding.0", "condition_embedder.text_embedder.linear_1"},
      {"text_embedding.2", "condition_embedder.text_embedder.linear_2"},
      {"time_projection.1", "condition_embedder.time_proj"},
  };
  RenameRules block{{"norm3", "norm2"},         {"ffn.0", "ffn.net.0.proj"},
                    {"ffn.2", "ffn.net.2"},     {"modulation", "scale_shift_table"},
                    {"before_proj", "proj_in"}, {"after_proj", "proj_out"}};
  add_module_rules(block, "self_attn", "attn1", attention);
  add_module_rules(block, "cross_attn", "attn2", attention);
  for (const char* list : {"blocks.#", "vace_blocks.#"}) add_module_rules(rules, list, list, block);
  add_module_rules(rules, "img_emb", "condition_embedder.image_embedder",
                   {{"proj.0", "norm1"},
                    {"proj.1", "ff.net.0.proj"},
                    {"proj.3", "ff.net.2"},
                    {"proj.4", "norm2"},
                    {"emb_pos", "pos_embed"}});
  return rules;
}

/// The published image-to-video conversions hold this norm, which nothing uses.
RenameRules diffusers_transformer_rules(const Names& /*names*/) { return {{"blocks.#.attn2.norm_added_q", ""}}; }

/// Shapes do not show which blocks get a hint. Unless a config says, they are evenly spaced, as in every published
/// model.
void infer_vace_config(ConfigInference& config) {
  config.set("_class_name", "WanVACETransformer3DModel");
  config.set("vace_in_channels", config.shape("vace_patch_embedding.weight", 5)[1]);
  config.shape("vace_blocks.0.proj_in.weight");  // This throws if there is no VACE block.
  const int64_t depth = config.length("blocks");
  const int64_t count = config.length("vace_blocks");
  const Config& given = config.given();
  if (given.has("vace_layers") && std::ssize(given.indices("vace_layers")) == count &&
      given.size("num_layers", depth) == depth) {
    return;
  }
  std::vector<int64_t> layers(count);
  for (int64_t i = 0; i < count; ++i) layers[i] = i * (depth / count);
  config.set("vace_layers", layers);
}

void infer_transformer_config(ConfigInference& config) {
  const Shape patch = config.shape("patch_embedding.weight", 5);
  const std::string image = "condition_embedder.image_embedder";
  config.set("_class_name", "WanTransformer3DModel");
  config.set_heads(patch[0], {config.given().size("attention_head_dim", 0), 128});
  config.set("patch_size", {patch[2], patch[3], patch[4]});
  config.set("in_channels", patch[1]);
  config.set("out_channels", config.out_features("proj_out") / (patch[2] * patch[3] * patch[4]));
  config.set("num_layers", config.length("blocks"));
  config.set("ffn_dim", config.out_features("blocks.0.ffn.net.0.proj"));
  config.set("freq_dim", config.in_features("condition_embedder.time_embedder.linear_1"));
  config.set("text_dim", config.in_features("condition_embedder.text_embedder.linear_1"));
  config.set("cross_attn_norm", config.has("blocks.0.norm2"));
  config.set("image_dim", config.has(image) ? Json(config.out_features(image + ".norm1")) : Json());
  config.set_or_null("added_kv_proj_dim", config.has("blocks.0.attn2.add_k_proj"), patch[0]);
  const std::string positions = image + ".pos_embed";
  config.set("pos_embed_seq_len", config.has_weight(positions) ? Json(config.shape(positions, 2)[-2]) : Json());
  if (config.has_weight("vace_patch_embedding.weight")) {
    infer_vace_config(config);
  } else {
    for (const char* key : {"vace_layers", "vace_in_channels"}) config.erase(key);
  }
}

/// GGUF's own tools stop at four axes, so some converters merge the first two of a patch embedding's five.
void restore_axes_of(const std::string& layer, ComponentWeights& weights) {
  const auto patch = weights.find(layer + ".weight");
  const auto bias = weights.find(layer + ".bias");
  if (patch == weights.end() || bias == weights.end()) return;
  StoredTensor tensor = patch->second.base.tensor;
  const int64_t width = bias->second.base.shape.count();
  if (tensor.shape.rank() != 4 || tensor.strides.rank() > 0 || width == 0) return;
  const int64_t planes = tensor.shape[0] * tensor.shape[1];
  if (planes % width != 0) return;
  tensor.shape = {width, planes / width, 1, tensor.shape[2], tensor.shape[3]};
  patch->second.base = StoredRows(tensor);
}

void restore_patch_axes(ComponentWeights& weights) {
  for (const char* layer : {"patch_embedding", "vace_patch_embedding"}) restore_axes_of(layer, weights);
}

/// Refuses a model that was trained for FastVideo's sparse attention.
void require_dense_attention(const Names& names, const std::string& origin) {
  const auto gate =
      std::ranges::find_if(names, [](const std::string& name) { return has_word(name, {"to.gate.compress"}); });
  if (gate == names.end()) return;
  throw InputError(
      "{} holds {}, a trained gate of FastVideo's sparse attention (VSA), which Upslope does not have. Without its "
      "gates the model gives another result. Use one for dense attention, such as "
      "FastVideo/FastWan2.2-TI2V-5B-FullAttn-Diffusers",
      origin, quote(*gate));
}

/// An image-to-video model's patch embedding takes the latents' channels, and then the image's. A LoRA that was trained
/// on a text-to-video model, or the reverse, is applied to the channels that both kinds have.
void adapt_patch_channels(LoraUpdate& update, const ComponentWeight& target, const ComponentWeights& weights) {
  const auto patch = weights.find("patch_embedding.weight");
  const auto head = weights.find("proj_out.weight");
  if (patch == weights.end() || &patch->second != &target || head == weights.end()) return;
  const Shape& own = target.base.shape;
  StoredTensor& wide = update.down ? *update.down : update.up;
  if (update.replaces || update.second || update.magnitudes || head->second.base.shape.rank() == 0 || own.rank() != 5 ||
      wide.shape.rank() != 5 || wide.shape == own.with(0, wide.shape[0])) {
    return;
  }
  const Shape shape = own.with(0, wide.shape[0]);
  const int64_t stored_width = wide.shape.without(0).count();
  const int64_t width = own.without(0).count();
  const int64_t shared = std::min(stored_width, width);
  if (wide.shape.with(1, own[1]) != shape || shared != head->second.base.shape[0]) return;
  const std::vector<float> stored = wide.values();
  std::vector<float> values(static_cast<size_t>(shape.count()));
  for (int64_t row = 0; row < shape[0]; ++row) std::copy_n(&stored[row * stored_width], shared, &values[row * width]);
  wide = wide.with_values(shape, std::move(values));
}

}  // namespace

const Architecture& transformer_architecture() {
  static const Architecture transformer{
      .description = "a Wan transformer",
      .class_names = {"WanTransformer3DModel", "WanVACETransformer3DModel"},
      .layouts = {{"condition_embedder.time_proj.weight", diffusers_transformer_rules},
                  {"time_projection.1.weight", original_transformer_rules}},
      .infer_config = infer_transformer_config,
      .convert_config = convert_original_config,
      .restore_shapes = restore_patch_axes,
      .require_supported = require_dense_attention,
      .optional_modules = {"image_embedder", "add_k_proj", "add_v_proj", "norm_added_k", "norm_added_q"},
      .adapt_lora = adapt_patch_channels};
  return transformer;
}

std::string original_name(const std::string& name) {
  static const RenameRules reversed = [] {
    RenameRules rules = original_transformer_rules({});
    for (RenameRule& rule : rules) std::swap(rule.from, rule.to);
    return rules;
  }();
  return convert_key(name, reversed).names.at(0);
}

}  // namespace upslope::wan
