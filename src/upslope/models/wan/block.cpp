#include "upslope/models/wan/block.h"

#include "upslope/ops/elementwise.h"

namespace upslope::wan {
namespace {

nn::LinearShape square(const TransformerConfig& config) { return {.in = config.width(), .out = config.width()}; }

Tensor by_head(const Tensor& x, int64_t heads) { return x.unflatten(-1, {heads, -1}); }

}  // namespace

SelfAttention::SelfAttention(const TransformerConfig& config, const nn::Parameters& parameters)
    : heads_(config.heads),
      epsilon_(config.epsilon),
      qkv_({parameters / "to_q", parameters / "to_k", parameters / "to_v"}, square(config)),
      q_norm_(parameters.precise("norm_q.weight", {config.width()})),
      k_norm_(parameters.precise("norm_k.weight", {config.width()})),
      out_(parameters / "to_out" / 0, square(config)) {}

Tensor SelfAttention::operator()(const Tensor& x, const Tensor& rotation, AttentionStrategy& strategy,
                                 const Epilogue& then) const {
  const auto [q, k, v] = qkv_(x);
  const auto [queries, keys] =
      qk_norm_rotate(by_head(q, heads_), by_head(k, heads_), q_norm_, k_norm_, rotation, epsilon_);
  return out_(strategy.attend(queries, keys, by_head(v, heads_)).flatten(2, 3), then);
}

CrossAttention::CrossAttention(const TransformerConfig& config, const nn::Parameters& parameters)
    : heads_(config.heads),
      q_(parameters / "to_q", square(config)),
      k_(parameters / "to_k", square(config)),
      v_(parameters / "to_v", square(config)),
      q_norm_(parameters / "norm_q", config.width(), config.epsilon),
      k_norm_(parameters / "norm_k", config.width(), config.epsilon),
      out_(parameters / "to_out" / 0, square(config)) {}

TextKeys CrossAttention::keys_of(const Tensor& text, int64_t last_row_copies) const {
  return {.k = by_head(k_norm_(k_(text)), heads_), .v = by_head(v_(text), heads_), .last_row_copies = last_row_copies};
}

Tensor CrossAttention::operator()(const Tensor& x, const TextKeys& text, const Epilogue& then) const {
  const Tensor q = by_head(q_norm_(q_(x)), heads_);
  return out_(attention(q, text.k, text.v, {.last_key_copies = text.last_row_copies}).flatten(2, 3), then);
}

Block::Block(const TransformerConfig& config, const nn::Parameters& parameters)
    : epsilon_(config.epsilon),
      modulation_(parameters.precise("scale_shift_table", {1, 6, config.width()})),
      self_attention_(config, parameters / "attn1"),
      cross_attention_(config, parameters / "attn2"),
      feed_forward_({parameters / "ffn.net.0.proj", {.in = config.width(), .out = config.ffn_dim}},
                    Activation::gelu_tanh, {parameters / "ffn.net.2", {.in = config.ffn_dim, .out = config.width()}}) {
  if (config.cross_attention_norm) cross_norm_.emplace(parameters / "norm2", config.width(), config.epsilon);
}

Tensor Block::operator()(Tensor x, const Tensor& time, const TextKeys& text, const Tensor& rotation,
                         AttentionStrategy& strategy) const {
  const auto [shift, scale, gate, ffn_shift, ffn_scale, ffn_gate] = (modulation_ + time).chunk<6>(1);
  x = self_attention_(norm_modulate(x, scale, shift, epsilon_), rotation, strategy, {.gate = gate, .residual = x});
  x = cross_attention_(cross_norm_ ? (*cross_norm_)(x) : x, text, {.residual = x});
  return feed_forward_(norm_modulate(x, ffn_scale, ffn_shift, epsilon_), {.gate = ffn_gate, .residual = x});
}

}  // namespace upslope::wan
