#include "upslope/models/wan/block.h"

#include "upslope/ops/elementwise.h"
#include "upslope/ops/lossy_attention.h"

namespace upslope::wan {
namespace {

/// Returns the channels of this rank's heads under tensor parallelism.
Range own(const TransformerConfig& config, const nn::Parameters& parameters) {
  return parameters.share(config.width(), config.head_dim);
}

nn::LinearShape to_heads(const TransformerConfig& config, const nn::Parameters& parameters) {
  return {.in = config.width(), .out = config.width(), .own_outputs = own(config, parameters)};
}

nn::Linear from_heads(const TransformerConfig& config, const nn::Parameters& parameters) {
  return {parameters / "to_out.0",
          {.in = config.width(), .out = config.width(), .own_inputs = {own(config, parameters)}}};
}

nn::ShardedRmsNorm norm_of_heads(const TransformerConfig& config, const nn::Parameters& parameters) {
  return {parameters, config.width(), own(config, parameters), config.epsilon};
}

/// Joins the groups into one sequence, and splits the heads: [1, tokens, heads, dim].
Tensor split_heads(const Tensor& x, int64_t dim) { return x.flatten(0, 1).unflatten(1, {-1, dim}).unsqueeze(0); }

}  // namespace

SelfAttention::SelfAttention(const TransformerConfig& config, const nn::Parameters& parameters)
    : head_dim_(config.head_dim),
      epsilon_(config.epsilon),
      qkv_({parameters / "to_q", parameters / "to_k", parameters / "to_v"}, to_heads(config, parameters)),
      q_norm_(norm_of_heads(config, parameters / "norm_q")),
      k_norm_(norm_of_heads(config, parameters / "norm_k")),
      out_(from_heads(config, parameters)) {}

Tensor SelfAttention::operator()(const nn::Operand& x, const Tensor& rotation, AttentionStrategy& strategy,
                                 const Epilogue& then) const {
  const auto [q, k, v] = qkv_(x);
  const auto [queries, keys] = qk_norm_rotate(split_heads(q, head_dim_), split_heads(k, head_dim_), q_norm_.weight(),
                                              k_norm_.weight(), rotation, epsilon_);
  const Qkv qkv{q_norm_.rescale_to_global_rms(queries, q), k_norm_.rescale_to_global_rms(keys, k),
                split_heads(v, head_dim_)};
  return out_(nn::attended(strategy, qkv, q), then);
}

// The key and value projections run once for each prompt, so quantising them would gain nothing.
CrossAttention::Source::Source(const TransformerConfig& config, const nn::Parameters& parameters,
                               const std::array<const char*, 3>& names)
    : k(parameters.quantized({}) / names[0], to_heads(config, parameters)),
      k_norm(norm_of_heads(config, parameters / names[1])),
      v(parameters.quantized({}) / names[2], to_heads(config, parameters)) {}

CrossAttention::CrossAttention(const TransformerConfig& config, const nn::Parameters& parameters)
    : head_dim_(config.head_dim),
      q_(parameters / "to_q", to_heads(config, parameters)),
      q_norm_(norm_of_heads(config, parameters / "norm_q")),
      text_(config, parameters, {"to_k", "norm_k", "to_v"}),
      out_(from_heads(config, parameters)) {
  if (config.image_dim > 0) image_ = Source(config, parameters, {"add_k_proj", "norm_added_k", "add_v_proj"});
}

KvCache CrossAttention::kv_cache_of(const Context& context) const {
  const auto project = [&](const Source& source, const Tensor& rows) {
    return std::array{split_heads(source.k_norm(source.k(rows)), head_dim_), split_heads(source.v(rows), head_dim_)};
  };
  return {project(text_, context.text), context.last_row_copies,
          image_ ? project(*image_, context.image) : std::array<Tensor, 2>()};
}

Tensor CrossAttention::operator()(const nn::Operand& x, const KvCache& keys, const Epilogue& then) const {
  const Tensor normed = q_norm_(q_(x));
  const Tensor q = split_heads(normed, head_dim_);
  const auto plain = [&] {
    Tensor mixed = attention(q, keys.text[0], keys.text[1], {.last_key_copies = keys.last_row_copies});
    if (image_) mixed = mixed + attention(q, keys.image[0], keys.image[1]);
    return mixed.reshape(normed.shape());
  };
  const auto in_fp8 = [&] {
    return attention_in_fp8(q, keys.text[0], keys.text[1], {}, {}, keys.last_row_copies).reshape(normed.shape());
  };
  return out_(nn::Operand::piecewise(normed, plain, !image_, in_fp8), then);
}

Block::Block(const TransformerConfig& config, const nn::Parameters& parameters)
    : epsilon_(config.epsilon),
      ends_block_(config.vace_layers.empty()),
      modulation_(parameters.precise("scale_shift_table", {1, 6, config.width()})),
      self_attention_(config, parameters / "attn1"),
      cross_attention_(config, parameters / "attn2"),
      feed_forward_(nn::Mlp::feed_forward(parameters / "ffn", config.width(), config.ffn_dim, Activation::gelu_tanh,
                                          config.width())) {
  if (config.cross_attention_norm) cross_norm_.emplace(parameters / "norm2", config.width(), config.epsilon);
}

Tensor Block::operator()(Tensor x, const Tensor& time, const KvCache& keys, const Tensor& rotation,
                         AttentionStrategy& strategy) const {
  const auto [shift, scale, gate, ffn_shift, ffn_scale, ffn_gate] = (modulation_ + time).chunk<6>(1);
  x = self_attention_(nn::modulated(x, scale, shift, epsilon_), rotation, strategy, {.gate = gate, .residual = x});
  x = cross_attention_(cross_norm_ ? cross_norm_->operand(x) : x, keys, {.residual = x});
  return feed_forward_(nn::modulated(x, ffn_scale, ffn_shift, epsilon_),
                       {.gate = ffn_gate, .residual = x, .ends_block = ends_block_});
}

}  // namespace upslope::wan
