#include "upslope/models/encoders/clip/layer.h"

#include "upslope/core/copy.h"
#include "upslope/models/encoders/resident_layers.h"
#include "upslope/ops/attention.h"
#include "upslope/ops/elementwise.h"

namespace upslope::clip {
namespace {

/// Computes x * sigmoid(1.702 x).
Tensor quick_gelu(const Tensor& x) {
  constexpr float steepness = 1.702F;
  return cast((1 / steepness) * activate(steepness * cast(x, DType::f32), Activation::silu), x.dtype());
}

}  // namespace

TowerConfig TowerConfig::read(const Config& config, int64_t width, int64_t heads) {
  config.require_one_of("hidden_act", {R"("quick_gelu")", R"("gelu")"});
  const TowerConfig read{.width = config.size("hidden_size", width),
                         .ffn_dim = config.size("intermediate_size", 4 * width),
                         .heads = config.size("num_attention_heads", heads),
                         .layers = config.size("num_hidden_layers", 12),
                         .has_quick_gelu = config.text("hidden_act", "quick_gelu") == "quick_gelu",
                         .epsilon = static_cast<float>(config.positive("layer_norm_eps", 1e-5))};
  config.require(read.width % read.heads == 0, "num_attention_heads", "a factor of hidden_size");
  return read;
}

Layer::Layer(const TowerConfig& config, const nn::Parameters& parameters)
    : config_(config),
      attention_norm_(parameters / "layer_norm1", config.width, config.epsilon),
      qkv_({parameters / "self_attn.q_proj", parameters / "self_attn.k_proj", parameters / "self_attn.v_proj"},
           {.in = config.width, .out = config.width}),
      out_(parameters / "self_attn.out_proj", {.in = config.width, .out = config.width}),
      ffn_norm_(parameters / "layer_norm2", config.width, config.epsilon),
      up_(parameters / "mlp.fc1", {.in = config.width, .out = config.ffn_dim}),
      down_(parameters / "mlp.fc2", {.in = config.ffn_dim, .out = config.width}) {}

std::shared_ptr<const Layer> Layer::of(const TowerConfig& config, const nn::Parameters& tower, int64_t index,
                                       const EncodeContext& context) {
  const nn::Parameters place = tower / "encoder.layers" / index;
  return encoder_layer(context, place, [&] { return Layer(config, place); });
}

Tensor Layer::operator()(Tensor x, const Tensor& mask) const {
  const int64_t heads = config_.heads;
  const auto [q, k, v] = qkv_(attention_norm_(x));
  x = out_(attention(by_head(q, heads), by_head(k, heads), by_head(v, heads), {.bias = mask}).flatten(2, 3),
           {.residual = x});
  const Tensor normed = ffn_norm_(x);
  const Tensor hidden =
      config_.has_quick_gelu ? quick_gelu(up_(normed)) : up_(normed, {.activation = Activation::gelu});
  return down_(hidden, {.residual = x});
}

}  // namespace upslope::clip
