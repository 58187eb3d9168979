#include "upslope/models/wan/config.h"

namespace upslope::wan {

TransformerConfig TransformerConfig::read(const Config& config) {
  config.require_one_of("_class_name", {R"("WanTransformer3DModel")"});
  config.require_one_of("qk_norm", {R"("rms_norm_across_heads")"});
  config.require_one_of("pos_embed_seq_len", {"null"});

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
  return c;
}

}  // namespace upslope::wan
