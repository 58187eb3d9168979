#include "upslope/models/wan/config.h"

#include <algorithm>

namespace upslope::wan {
namespace {

std::vector<int64_t> read_vace_layers(const Config& config, int64_t depth) {
  std::vector<int64_t> layers{0, 5, 10, 15, 20, 25, 30, 35};
  if (config.has("vace_layers")) layers = config.indices("vace_layers");
  std::ranges::sort(layers);
  // A random model's config names no class, and may have been cut to fewer layers.
  if (!config.has("_class_name")) layers.erase(std::ranges::lower_bound(layers, depth), layers.end());
  config.require(
      !layers.empty() && layers[0] == 0 && layers.back() < depth && std::ranges::adjacent_find(layers) == layers.end(),
      "vace_layers", "distinct numbers below num_layers, of which one is 0");
  return layers;
}

}  // namespace

bool is_vace_config(const Config& config) {
  return config.has("_class_name") ? config.text("_class_name", "") == "WanVACETransformer3DModel"
                                   : config.has("vace_layers");
}

TransformerConfig TransformerConfig::read(const Config& config) {
  config.require_one_of("_class_name", {R"("WanTransformer3DModel")", R"("WanVACETransformer3DModel")"});
  config.require_one_of("qk_norm", {R"("rms_norm_across_heads")"});

  TransformerConfig c;
  c.heads = config.size("num_attention_heads", c.heads);
  c.head_dim = config.size("attention_head_dim", c.head_dim);
  c.layers = config.size("num_layers", c.layers);
  c.ffn_dim = config.size("ffn_dim", c.ffn_dim);
  c.text_dim = config.size("text_dim", c.text_dim);
  c.time_dim = config.size("freq_dim", c.time_dim);
  c.in_channels = config.size("in_channels", c.in_channels);
  c.channels = config.size("out_channels", c.in_channels);
  c.image_dim = config.size("image_dim", 0);
  c.max_positions = config.size("rope_max_seq_len", c.max_positions);
  c.cross_attention_norm = config.flag("cross_attn_norm", c.cross_attention_norm);
  c.epsilon = static_cast<float>(config.positive("eps", c.epsilon));
  const std::vector<int64_t> patch = config.sizes("patch_size", {1, c.patch, c.patch});
  config.require(patch.size() == 3 && patch[0] == 1 && patch[1] == patch[2], "patch_size", "[1, side, side]");
  c.patch = patch[1];
  config.require(c.head_dim % 2 == 0, "attention_head_dim", "even");
  config.require(config.size("added_kv_proj_dim", 0) == (c.image_dim > 0 ? c.width() : 0), "added_kv_proj_dim",
                 "the model's width where there is an image_dim, and else null");
  if (c.image_dim > 0) c.image_positions = config.size("pos_embed_seq_len", 0);
  if (is_vace_config(config)) {
    config.require(c.image_dim == 0, "image_dim", "null in a VACE model");
    c.vace_layers = read_vace_layers(config, c.layers);
    c.vace_channels = config.size("vace_in_channels", 96);
  }
  return c;
}

}  // namespace upslope::wan
