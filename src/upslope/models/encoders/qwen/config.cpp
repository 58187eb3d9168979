#include "upslope/models/encoders/qwen/config.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "upslope/io/json.h"

namespace upslope::qwen {
namespace {

/// The values that transformers gives to absent keys. A 0 is derived from the other sizes.
struct TextDefaults {
  int64_t vocabulary;
  int64_t width;
  int64_t layers;
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  int64_t ffn_dim;
  double epsilon;
  double rope_theta;
};

TextDefaults text_defaults(std::string_view type) {
  if (type == "llama") return {32000, 4096, 32, 32, 0, 0, 11008, 1e-6, 1e4};
  if (type == "qwen2_5_vl") return {152064, 8192, 80, 64, 8, 0, 29568, 1e-5, 1e6};
  return {151936, 4096, 32, 32, 32, 128, 22016, 1e-6, type == "qwen3_vl" ? 5e5 : 1e4};
}

op::Curve read_activation(const Config& config, const char* otherwise) {
  using enum op::Curve;
  static const std::map<std::string, op::Curve> curves{{"silu", silu},
                                                       {"gelu", gelu},
                                                       {"gelu_pytorch_tanh", gelu_tanh},
                                                       {"gelu_new", gelu_tanh},
                                                       {"quick_gelu", quick_gelu}};
  const auto found = curves.find(config.text("hidden_act", otherwise));
  config.require(found != curves.end(), "hidden_act", "silu or a GELU");
  return found->second;
}

/// transformers 4 has rope_scaling with rope_theta beside it, and transformers 5 has both in rope_parameters.
Config rope_parameters(const Config& config) {
  Config rope = nested_config(config, config.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  rope.require_one_of(rope.has("rope_type") ? "rope_type" : "type", {R"("default")", R"("mrope")", R"("axial")"});
  return rope;
}

double read_rope_theta(const Config& config, double otherwise) {
  return rope_parameters(config).positive("rope_theta", config.positive("rope_theta", otherwise));
}

std::vector<int64_t> indices_or(const Config& config, const char* key, const std::vector<int64_t>& otherwise) {
  return config.has(key) ? config.indices(key) : otherwise;
}

/// Qwen2.5-VL gives each axis a run of the pairs. Qwen3-VL deals them out in turn, and gives the rest to time.
std::vector<int> read_rope_axes(const Config& rope, std::string_view type, int64_t pairs) {
  std::vector<int> axes;
  if (type == "qwen2_5_vl") {
    const std::vector<int64_t> sections = indices_or(rope, "mrope_section", {16, 24, 24});
    rope.require(std::reduce(sections.begin(), sections.end()) == pairs, "mrope_section",
                 fmt::format("a list whose sum is {}, which is half of a head", pairs));
    for (size_t i = 0; i < sections.size(); ++i) axes.insert(axes.end(), sections[i], static_cast<int>(i % 3));
  } else if (type == "qwen3_vl") {
    const std::vector<int64_t> sections = indices_or(rope, "mrope_section", {24, 20, 20});
    rope.require(sections.size() == 3, "mrope_section", "three numbers");
    for (int pair = 0; pair < pairs; ++pair) axes.push_back(pair < 3 * sections[pair % 3] ? pair % 3 : 0);
  }
  axes.resize(pairs);
  return axes;
}

void require_full_attention(const Config& text, int64_t layers) {
  if (text.has("layer_types")) {
    const Json& types = text.json()["layer_types"];
    text.require(std::ranges::all_of(types, [](const Json& type) { return type == "full_attention"; }), "layer_types",
                 "full_attention in every layer");
  } else {
    text.require(
        !text.flag("use_sliding_window", false) || text.number("max_window_layers", 0) >= static_cast<double>(layers),
        "use_sliding_window", "false");
  }
}

int32_t read_token(const Config& config, const char* key, int32_t otherwise) {
  const double id = config.number(key, otherwise);
  config.require(id >= 0 && id <= INT32_MAX, key, "a token's number");
  return static_cast<int32_t>(id);
}

VisionConfig read_vision(const Config& whole, bool is_qwen3) {
  const Config config = nested_config(whole, "vision_config");
  config.require_one_of("in_channels", {"3"});
  VisionConfig read{.is_qwen3 = is_qwen3,
                    .width = config.size("hidden_size", is_qwen3 ? 1152 : 3584),
                    .layers = config.size("depth", is_qwen3 ? 27 : 32),
                    .heads = config.size("num_heads", 16),
                    .ffn_dim = config.size("intermediate_size", is_qwen3 ? 4304 : 3420),
                    .activation = read_activation(config, is_qwen3 ? "gelu_pytorch_tanh" : "silu"),
                    .patch = config.size("patch_size", is_qwen3 ? 16 : 14),
                    .temporal_patch = config.size("temporal_patch_size", 2),
                    .merge = config.size("spatial_merge_size", 2),
                    .out_width = config.size("out_hidden_size", 3584),
                    .rope_theta = read_rope_theta(config, 1e4),
                    .image_token = read_token(whole, "image_token_id", 151655),
                    .video_token = read_token(whole, "video_token_id", 151656)};
  if (is_qwen3) {
    const int64_t positions = config.size("num_position_embeddings", 2304);
    read.position_side = std::llround(std::sqrt(static_cast<double>(positions)));
    config.require(read.position_side * read.position_side == positions, "num_position_embeddings", "a square");
    read.deepstack_layers = indices_or(config, "deepstack_visual_indexes", {8, 16, 24});
  } else {
    read.window = config.size("window_size", 112) / read.merge / read.patch;
    read.full_attention_layers = indices_or(config, "fullatt_block_indexes", {7, 15, 23, 31});
  }
  return read;
}

}  // namespace

Config nested_config(const Config& config, const char* key) {
  const Json inner = config.has(key) ? config.json()[key] : Json::object();
  config.require(inner.is_object(), key, "an object");
  return {inner, fmt::format("{}'s {}", config.origin(), key)};
}

Config text_config(const Config& config) {
  return config.has("text_config") ? nested_config(config, "text_config") : config;
}

EncoderConfig EncoderConfig::read(const Config& config) {
  config.require_one_of("model_type", {R"("qwen3")", R"("qwen2_5_vl")", R"("qwen3_vl")", R"("llama")"});
  const std::string type = config.text("model_type", "qwen3");
  const TextDefaults usual = text_defaults(type);
  const Config text = text_config(config);
  const int64_t width = text.size("hidden_size", usual.width);
  const int64_t layers = text.size("num_hidden_layers", usual.layers);
  const int64_t heads = text.size("num_attention_heads", usual.heads);
  const bool has_a_group_per_head = usual.kv_heads == 0 || text.json().contains("num_key_value_heads");  // if null
  const bool attention_bias = type != "qwen2_5_vl" && text.flag("attention_bias", false);
  EncoderConfig read{.vocabulary = text.size("vocab_size", usual.vocabulary),
                     .width = width,
                     .layers = layers,
                     .uncut_layers = text.size("uncut_layers", layers),
                     .heads = heads,
                     .kv_heads = text.size("num_key_value_heads", has_a_group_per_head ? heads : usual.kv_heads),
                     .head_dim = text.size("head_dim", usual.head_dim > 0 ? usual.head_dim : width / heads),
                     .ffn_dim = text.size("intermediate_size", usual.ffn_dim),
                     .activation = read_activation(text, "silu"),
                     .epsilon = static_cast<float>(text.positive("rms_norm_eps", usual.epsilon)),
                     .qk_norm = type.starts_with("qwen3"),
                     .qkv_bias = attention_bias || type == "qwen2_5_vl",
                     .out_bias = attention_bias,
                     .rope_theta = read_rope_theta(text, usual.rope_theta)};
  text.require(heads % read.kv_heads == 0, "num_key_value_heads", "a divisor of num_attention_heads");
  text.require(read.head_dim > 0 && read.head_dim % 2 == 0, "head_dim", "even");
  text.require_one_of("mlp_bias", {"false"});
  text.require_one_of("is_causal", {"true"});
  require_full_attention(text, layers);
  read.rope_axes = read_rope_axes(rope_parameters(text), type, read.head_dim / 2);
  if (type.ends_with("_vl") && config.has("vision_config")) read.vision = read_vision(config, type == "qwen3_vl");
  return read;
}

}  // namespace upslope::qwen
