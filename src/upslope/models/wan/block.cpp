#include "upslope/models/wan/block.h"

#include "upslope/ops/elementwise.h"

namespace upslope::wan {
namespace {

nn::LinearShape square(const TransformerConfig& config) { return {.in = config.width(), .out = config.width()}; }

/// All groups as one sequence: [1, tokens, heads, dim].
Tensor in_clip(const Tensor& x, int64_t heads) { return by_head(x.flatten(0, 1), heads).unsqueeze(0); }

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
      qk_norm_rotate(in_clip(q, heads_), in_clip(k, heads_), q_norm_, k_norm_, rotation, epsilon_);
  return out_(strategy.attend(queries, keys, in_clip(v, heads_), {}).reshape(q.shape()), then);
}

CrossAttention::CrossAttention(const TransformerConfig& config, const nn::Parameters& parameters)
    : heads_(config.heads),
      q_(parameters / "to_q", square(config)),
      q_norm_(parameters / "norm_q", config.width(), config.epsilon),
      text_{{parameters / "to_k", square(config)},
            {parameters / "norm_k", config.width(), config.epsilon},
            {parameters / "to_v", square(config)}},
      out_(parameters / "to_out" / 0, square(config)) {
  if (config.image_dim == 0) return;
  image_ = {{parameters / "add_k_proj", square(config)},
            {parameters / "norm_added_k", config.width(), config.epsilon},
            {parameters / "add_v_proj", square(config)}};
}

ContextKeys CrossAttention::keys_of(const Context& context) const {
  const auto project = [&](const Source& source, const Tensor& rows) {
    return std::array{by_head(source.k_norm(source.k(rows)), heads_), by_head(source.v(rows), heads_)};
  };
  return {project(text_, context.text), context.last_row_copies,
          image_ ? project(*image_, context.image) : std::array<Tensor, 2>()};
}

Tensor CrossAttention::operator()(const Tensor& x, const ContextKeys& keys, const Epilogue& then) const {
  const Tensor normed = q_norm_(q_(x));
  const Tensor q = in_clip(normed, heads_);
  Tensor mixed = attention(q, keys.text[0], keys.text[1], {.last_key_copies = keys.last_row_copies});
  if (image_) mixed = mixed + attention(q, keys.image[0], keys.image[1]);
  return out_(mixed.reshape(normed.shape()), then);
}

Block::Block(const TransformerConfig& config, const nn::Parameters& parameters)
    : epsilon_(config.epsilon),
      modulation_(parameters.precise("scale_shift_table", {1, 6, config.width()})),
      self_attention_(config, parameters / "attn1"),
      cross_attention_(config, parameters / "attn2"),
      feed_forward_(nn::Mlp::feed_forward(parameters / "ffn", config.width(), config.ffn_dim, Activation::gelu_tanh,
                                          config.width())) {
  if (config.cross_attention_norm) cross_norm_.emplace(parameters / "norm2", config.width(), config.epsilon);
}

Tensor Block::operator()(Tensor x, const Tensor& time, const ContextKeys& keys, const Tensor& rotation,
                         AttentionStrategy& strategy) const {
  const auto [shift, scale, gate, ffn_shift, ffn_scale, ffn_gate] = (modulation_ + time).chunk<6>(1);
  x = self_attention_(norm_modulate(x, scale, shift, epsilon_), rotation, strategy, {.gate = gate, .residual = x});
  x = cross_attention_(cross_norm_ ? (*cross_norm_)(x) : x, keys, {.residual = x});
  return feed_forward_(norm_modulate(x, ffn_scale, ffn_shift, epsilon_), {.gate = ffn_gate, .residual = x});
}

}  // namespace upslope::wan
