#include "upslope/models/krea2/text_fusion.h"

namespace upslope::krea2 {

TextFusion::Block::Block(const BlockSizes& sizes, const nn::Parameters& parameters)
    : epsilon_(sizes.epsilon),
      attention_norm_(norm_weight(parameters / "norm1", sizes.width())),
      attention_(sizes, parameters / "attn"),
      ffn_norm_(norm_weight(parameters / "norm2", sizes.width())),
      ffn_(feed_forward(sizes, parameters / "ff")) {}

Tensor TextFusion::Block::operator()(const Tensor& x, int64_t length) const {
  const auto batched = [&](const Tensor& rows) { return rows.select(0, 0).unflatten(0, {x.size(1) / length, length}); };
  const auto attend = [&](const Qkv& qkv) { return attention(batched(qkv[0]), batched(qkv[1]), batched(qkv[2])); };
  const Tensor attended = attention_(rms_norm(x, attention_norm_, epsilon_), {}, attend, {.residual = x});
  return ffn_(rms_norm(attended, ffn_norm_, epsilon_), {.residual = attended});
}

// The encoder's states are not normalised, and may overflow fp16. The fusion then computes in fp32, as the encoder
// does.
TextFusion::TextFusion(const TransformerConfig& config, const nn::Parameters& transformer,
                       nn::BlockOffloader& offloader)
    : config_(config.text),
      dtype_(transformer.dtype() == DType::f16 ? DType::f32 : transformer.dtype()),
      layerwise_blocks_(
          transformer.in(dtype_) / "text_fusion.layerwise_blocks", {0, config_.layerwise_blocks},
          [sizes = config_.sizes](const nn::Parameters& all, int64_t i) { return Block(sizes, all / i); }, offloader,
          /*rarely_used=*/true),
      projector_(transformer.in(DType::f32) / "text_fusion.projector",
                 {.in = config_.hidden_states, .out = 1, .bias = false}),
      refiner_blocks_(
          transformer.in(dtype_) / "text_fusion.refiner_blocks", {0, config_.refiner_blocks},
          [sizes = config_.sizes](const nn::Parameters& all, int64_t i) { return Block(sizes, all / i); }, offloader,
          /*rarely_used=*/true),
      norm_(norm_weight(transformer / "txt_in.norm", config_.sizes.width())),
      projection_(nn::Mlp::embedder(transformer.in(dtype_) / "txt_in", config_.sizes.width(), Activation::gelu_tanh,
                                    config.sizes.width())) {}

Tensor TextFusion::operator()(const Tensor& states) const {
  const int64_t tokens = states.size(1);
  const int64_t width = config_.sizes.width();
  Tensor x = cast(states, dtype_).reshape({1, tokens * config_.hidden_states, width});
  for (int64_t i = 0; i < layerwise_blocks_.size(); ++i) x = layerwise_blocks_[i](x, config_.hidden_states);

  const Tensor states_last = x.reshape({tokens, config_.hidden_states, width}).transpose(1, 2);
  x = cast(projector_(contiguous(cast(states_last, DType::f32))), dtype_).reshape({1, tokens, width});

  for (int64_t i = 0; i < refiner_blocks_.size(); ++i) x = refiner_blocks_[i](x, tokens);
  return projection_(rms_norm(x, norm_, config_.sizes.epsilon));
}

}  // namespace upslope::krea2
