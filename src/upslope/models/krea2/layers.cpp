#include "upslope/models/krea2/layers.h"

#include "upslope/core/copy.h"
#include "upslope/ops/activation.h"
#include "upslope/ops/elementwise.h"

namespace upslope::krea2 {

Tensor norm_weight(const nn::Parameters& norm, int64_t width) { return norm.precise("weight", {width}) + 1; }

nn::GatedMlp feed_forward(const BlockSizes& sizes, const nn::Parameters& ffn) {
  return {{ffn / "gate", ffn / "up", ffn / "down"}, sizes.width(), sizes.ffn_dim};
}

GatedAttention::GatedAttention(const BlockSizes& sizes, const nn::Parameters& attention)
    : sizes_(sizes),
      group_size_(sizes.heads / sizes.kv_heads),
      kv_channels_(attention.share(sizes.kv_heads * sizes.head_dim, sizes.head_dim)),
      channels_{kv_channels_.first * group_size_, kv_channels_.count * group_size_},
      q_and_gate_({attention / "to_q", attention / "to_gate"},
                  {.in = sizes.width(), .out = sizes.width(), .bias = false, .own_outputs = channels_}),
      kv_({attention / "to_k", attention / "to_v"},
          {.in = sizes.width(), .out = sizes.kv_heads * sizes.head_dim, .bias = false, .own_outputs = kv_channels_}),
      q_norm_(norm_weight(attention / "norm_q", sizes.head_dim)),
      k_norm_(norm_weight(attention / "norm_k", sizes.head_dim)),
      out_(attention / "to_out.0",
           {.in = sizes.width(), .out = sizes.width(), .bias = false, .own_inputs = {channels_}}) {}

Tensor GatedAttention::repeat_kv(const Tensor& x) const {
  Tensor heads = x.unflatten(2, {-1, sizes_.head_dim});
  if (group_size_ == 1) return heads;
  const Tensor groups = heads.unsqueeze(3);
  return contiguous(groups.expand(groups.shape().with(3, group_size_))).flatten(2, 3);
}

Tensor GatedAttention::operator()(const nn::Operand& x, const Tensor& rotation, const Attend& attend,
                                  const Epilogue& epilogue) const {
  const auto [queries, gate] = q_and_gate_(x);
  const auto [keys, values] = kv_(x);
  const auto normed = [&](const Tensor& q, const Tensor& k) -> std::array<Tensor, 2> {
    if (rotation) return qk_norm_rotate(q, k, q_norm_, k_norm_, rotation, sizes_.epsilon);
    // Without RoPE, a head may have an odd width, which the fused op does not take.
    return {rms_norm(q, q_norm_, sizes_.epsilon), rms_norm(k, k_norm_, sizes_.epsilon)};
  };
  const auto [q, k] = normed(queries.unflatten(2, {-1, sizes_.head_dim}), repeat_kv(keys));
  const Tensor mixed = attend({q, k, repeat_kv(values)}).reshape(gate.shape());
  return out_(activate(gate, mixed, {op::Curve::sigmoid}), epilogue);
}

}  // namespace upslope::krea2
