#include "upslope/models/krea2/config.h"

#include "upslope/io/json.h"
#include "upslope/models/mmdit/rope_widths.h"

namespace upslope::krea2 {
namespace {

TextFusionConfig read_text_fusion(const Config& config, float epsilon) {
  const auto blocks = [&](const char* key) {
    return config.has(key) && config.json().at(key) == 0 ? 0 : config.size(key, 2);
  };
  const int64_t width = config.size("text_hidden_dim", 2560);
  const int64_t heads = config.size("text_num_attention_heads", 20);
  const int64_t kv_heads = config.size("text_num_key_value_heads", 20);
  config.require(width % heads == 0, "text_num_attention_heads", "a divisor of text_hidden_dim");
  config.require(heads % kv_heads == 0, "text_num_key_value_heads", "a divisor of text_num_attention_heads");
  return {.sizes = {heads, kv_heads, width / heads, config.size("text_intermediate_size", 6912), epsilon},
          .hidden_states = config.size("num_text_layers", 12),
          .layerwise_blocks = blocks("num_layerwise_text_blocks"),
          .refiner_blocks = blocks("num_refiner_text_blocks")};
}

}  // namespace

TransformerConfig TransformerConfig::read(const Config& config) {
  config.require_one_of("_class_name", {R"("Krea2Transformer2DModel")"});
  const BlockSizes sizes{.heads = config.size("num_attention_heads", 48),
                         .kv_heads = config.size("num_key_value_heads", 12),
                         .head_dim = config.size("attention_head_dim", 128),
                         .ffn_dim = config.size("intermediate_size", 16384),
                         .epsilon = static_cast<float>(config.positive("norm_eps", 1e-5))};
  config.require(sizes.heads % sizes.kv_heads == 0, "num_key_value_heads", "a divisor of num_attention_heads");
  const Shape axes = mmdit::read_rope_widths(config, {32, 48, 48}, sizes.head_dim);
  const int64_t sinusoids = config.size("timestep_embed_dim", 256);
  config.require(sinusoids % 2 == 0, "timestep_embed_dim", "even");
  return {.sizes = sizes,
          .layers = config.size("num_layers", 28),
          .patch_dim = config.size("in_channels", 64),
          .sinusoids = sinusoids,
          .rope = {axes, config.positive("rope_theta", 1000)},
          .text = read_text_fusion(config, sizes.epsilon)};
}

}  // namespace upslope::krea2
