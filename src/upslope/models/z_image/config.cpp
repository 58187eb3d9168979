#include "upslope/models/z_image/config.h"

#include <algorithm>

#include "upslope/models/mmdit/rope_widths.h"

namespace upslope::z_image {

// n_kv_heads is not read, since diffusers gives every head its own keys and values whatever that says.
TransformerConfig TransformerConfig::read(const Config& config) {
  config.require_one_of("_class_name", {R"("ZImageTransformer2DModel")"});
  config.require_one_of("all_patch_size", {"[2]"});
  config.require_one_of("all_f_patch_size", {"[1]"});
  config.require_one_of("siglip_feat_dim", {"null"});
  const int64_t width = config.size("dim", 3840);
  const int64_t heads = config.size("n_heads", 30);
  config.require(width % heads == 0, "dim", "a multiple of n_heads");
  const Shape axes = mmdit::read_rope_widths(config, {32, 48, 48}, width / heads, "axes_dims", "dim / n_heads");
  const std::vector<int64_t> lengths = config.sizes("axes_lens", {1024, 512, 512});
  config.require(lengths.size() == 3, "axes_lens", "three numbers");
  return {.width = width,
          .heads = heads,
          .ffn_dim = 8 * width / 3,
          .layers = config.size("n_layers", 30),
          .refiner_layers = config.number("n_refiner_layers", 2) == 0 ? 0 : config.size("n_refiner_layers", 2),
          .channels = config.size("in_channels", 16),
          .text_dim = config.size("cap_feat_dim", 2560),
          .epsilon = static_cast<float>(config.positive("norm_eps", 1e-5)),
          .has_qk_norm = config.flag("qk_norm", true),
          .time_scale = static_cast<float>(config.number("t_scale", 1000)),
          .rotary_widths = axes,
          .rope_theta = config.positive("rope_theta", 256),
          .most_patches = std::max(lengths[1], lengths[2])};
}

}  // namespace upslope::z_image
