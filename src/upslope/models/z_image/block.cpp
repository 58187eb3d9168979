#include "upslope/models/z_image/block.h"

#include "upslope/core/copy.h"
#include "upslope/ops/activation.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/rotate.h"

namespace upslope::z_image {
namespace {

constexpr float qk_norm_epsilon = 1e-5F;  // norm_eps does not apply to the QK norm.

// With the real weights, the outputs of attention and of the feed-forward overflow fp16. An RMSNorm follows each, so in
// fp16 they are scaled down by a power of two, and that norm's epsilon by its square. Unlike a clamp, this leaves the
// result as it is.

/// This scales attention's input, so the QK norm is needed to restore the queries and the keys.
float attention_scale(const TransformerConfig& config, const nn::Parameters& block) {
  return block.dtype() == DType::f16 && config.has_qk_norm ? 1.0F / 16 : 1;
}

float feed_forward_scale(const nn::Parameters& block) { return block.dtype() == DType::f16 ? 1.0F / 128 : 1; }

float epsilon_at(float scale, float epsilon) { return scale * scale * epsilon; }

mmdit::Sizes attention_sizes(const TransformerConfig& config, const nn::Parameters& block) {
  return {.heads = config.heads,
          .head_dim = config.head_dim(),
          .has_qk_norm = config.has_qk_norm,
          .has_bias = false,
          .norm_epsilon = epsilon_at(attention_scale(config, block), qk_norm_epsilon)};
}

std::function<Tensor(const nn::Operand&, bool)> scaled_swiglu(const TransformerConfig& config,
                                                              const nn::Parameters& ffn) {
  const float scale = feed_forward_scale(ffn);
  if (scale == 1) {
    return [swiglu = nn::SwiGlu(ffn / "w1", ffn / "w3", config.width, config.ffn_dim)](
               const nn::Operand& x, bool is_read) { return swiglu(x, {}, is_read); };
  }
  const nn::LinearShape shape{
      .in = config.width, .out = config.ffn_dim, .bias = false, .own_outputs = nn::hidden_share(ffn, config.ffn_dim)};
  return [scale, gate = nn::Linear(ffn / "w1", shape), up = nn::Linear(ffn / "w3", shape)](const nn::Operand& x,
                                                                                           bool /*is_read*/) {
    const Tensor scaled = scale * up(x);
    return activate(gate(x), scaled, {op::Curve::silu});
  };
}

}  // namespace

Tensor load_norm_weights(const TransformerConfig& config, const nn::Parameters& block) {
  const auto row = [&](std::string_view norm) { return (block / norm).precise("weight", {config.width}).unsqueeze(0); };
  return concatenate(std::array{attention_scale(config, block) * row("attention_norm1"), row("attention_norm2"),
                                row("ffn_norm1"), row("ffn_norm2")},
                     0);
}

Tensor rotation_for_blocks(const TransformerConfig& config, const Tensor& table, DType dtype) {
  return config.has_qk_norm ? prepared_rotation(table, dtype) : table;
}

Block::Block(const TransformerConfig& config, const nn::Parameters& block)
    : has_qk_norm_(config.has_qk_norm),
      epsilon_(config.epsilon),
      epsilon_after_attention_(epsilon_at(attention_scale(config, block), config.epsilon)),
      epsilon_after_feed_forward_(epsilon_at(feed_forward_scale(block), config.epsilon)),
      no_shift_(block.quantized_type() ? zeros({{1, 1, config.width}, DType::f32}, block.device()) : Tensor()),
      qkv_(attention_sizes(config, block), block / "attention"),
      to_out_(mmdit::output_projection(attention_sizes(config, block), block / "attention.to_out.0")),
      swiglu_(scaled_swiglu(config, block / "feed_forward")),
      down_(block / "feed_forward.w2", {.in = config.ffn_dim,
                                        .out = config.width,
                                        .bias = false,
                                        .own_inputs = {nn::hidden_share(block, config.ffn_dim)}}) {}

nn::Operand Block::normed(const Tensor& x, const Tensor& weight) const {
  return {x, [this, x, weight] { return rms_norm(x, weight, epsilon_); },
          [this, x, weight](Quantization to) {
            return rms_modulate_quantized(x, weight.reshape(no_shift_.shape()), no_shift_, epsilon_, to);
          }};
}

Qkv Block::rotated_qkv(const nn::Operand& x, const Tensor& rotation) const {
  Qkv qkv = qkv_(x, rotation);
  if (has_qk_norm_) return qkv;  // RoPE is fused with that norm.
  const auto rotated = [&](const Tensor& heads) {
    return rotate(heads, rotation.select(2, 0), rotation.select(2, 1), {true, false});
  };
  return {rotated(qkv[0]), rotated(qkv[1]), qkv[2]};
}

Tensor Block::operator()(const Tensor& x, const Tensor& norm_weights, const Tensor& rotation,
                         AttentionStrategy& attention, const Tensor& into) const {
  const auto weight = [&](int64_t norm) { return norm_weights.select(0, norm); };
  const Epilogue before_norm{.is_costly = true};  // A norm's backward reads its input.
  const bool is_read = down_.reads_input(before_norm);
  const auto [y, hidden] = [&]() -> std::array<Tensor, 2> {
    const Tensor attended =
        to_out_(nn::attended(attention, rotated_qkv(normed(x, weight(0)), rotation), x), before_norm);
    if (no_shift_) {  // The next norm is fused with quantising instead.
      const Tensor sum = rms_norm_add(attended, weight(1), x, epsilon_after_attention_);
      return {sum, swiglu_(normed(sum, weight(2)), is_read)};
    }
    const auto [sum, next] = rms_norm_add_norm(attended, weight(1), x, epsilon_after_attention_, weight(2), epsilon_);
    return {sum, swiglu_(next, is_read)};
  }();
  return rms_norm_add(down_(hidden, before_norm), weight(3), y, epsilon_after_feed_forward_, into, /*ends_block=*/true);
}

}  // namespace upslope::z_image
