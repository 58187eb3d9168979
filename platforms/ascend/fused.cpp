// Norms, the rotary embedding and attention. These operators are given contiguous tensors only.

#include "ascend/kernels.h"
#include "ascend/operators.h"
#include "upslope/core/copy.h"

namespace upslope::ascend {
namespace {

Tensor f32_temporary(const Shape& shape, const Tensor& beside) { return {{shape, DType::f32}, beside.device()}; }

void layer_norm(const op::LayerNorm& op, const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& y) {
  run(cann::aclnnLayerNorm, contiguous(x), Shape{x.size(-1)}, contiguous(weight), contiguous(bias), op.epsilon, y, {},
      {});
}

// aclnnAdaLayerNorm would round the scale and shift to x's type. As a plain norm's weight and bias they stay fp32.
void norm_modulate(const op::NormModulate& op, const Tensor& x, const Tensor& scale, const Tensor& shift,
                   const Tensor& y) {
  const Tensor weights = temporary_like(scale);
  run(cann::aclnnAdds, scale, 1, 1, weights);
  for (int64_t i = 0; i < x.size(0); ++i) {
    layer_norm({op.epsilon}, x.select(0, i), weights.select(0, i).select(0, 0), shift.select(0, i).select(0, 0),
               y.select(0, i));
  }
}

void rms_norm(const op::RmsNorm& op, const Tensor& x, const Tensor& weight, const Tensor& y) {
  const Tensor normed = op.activation == Activation::none ? y : temporary_like(y);
  run(cann::aclnnRmsNorm, contiguous(x), contiguous(weight), op.epsilon, normed,
      f32_temporary(x.shape().with(-1, 1), x));
  if (op.activation != Activation::none) unary({function_of(op.activation)}, normed, y);
}

// The operator wants the channels first, and the weights in x's type: so all of it is fp32.
void group_norm(const op::GroupNorm& op, const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& y) {
  const Tensor planes = f32_temporary(x.transpose(1, 2).shape(), x);
  const Tensor normed = temporary_like(planes);
  copy(x.transpose(1, 2), planes);
  const Shape groups{x.size(0), op.groups};
  run(cann::aclnnGroupNorm, planes, contiguous(weight), contiguous(bias), x.size(0), x.size(2), x.size(1), op.groups,
      op.epsilon, normed, f32_temporary(groups, x), f32_temporary(groups, x));
  if (op.activation != Activation::none) unary({function_of(op.activation)}, normed, planes);
  copy((op.activation == Activation::none ? normed : planes).transpose(1, 2), y);
}

bool qk_norm_rotate(const op::QkNormRotate& op, const Tensor& q, const Tensor& k, const Tensor& q_weight,
                    const Tensor& k_weight, const Tensor& rotation, const Tensor& q_out, const Tensor& k_out) {
  constexpr int64_t neighbours_mode = 1;
  const auto norm = [&](const Tensor& x, const Tensor& weight, const Tensor& y) {
    const auto spans = [&](const Tensor& all) { return weight.size(0) == all.size(3) ? all : all.flatten(2, 3); };
    rms_norm({op.epsilon, Activation::none}, spans(x), weight, spans(y));
  };
  if (!rotation) {
    norm(q, q_weight, q_out);
    norm(k, k_weight, k_out);
    return true;
  }
  if (q.size(3) >= 896 || q.size(0) * q.size(2) >= 1000) return false;

  // The operator wants the cosine and the sine once for each of a pair, as [1, tokens, 1, dim].
  const Tensor tables({rotation.shape().with(0, 2 * q.size(1)), q.dtype()}, q.device());
  copy(rotation.permute({2, 0, 1}).unsqueeze(-1), tables.unflatten(0, {2, -1}));
  const auto [cosines, sines] = tables.reshape({2, q.size(1), 1, q.size(3)}).chunk<2>(0);
  for (const auto& [x, weight, y] : {std::array{q, q_weight, q_out}, {k, k_weight, k_out}}) {
    const Tensor normed = temporary_like(y);
    norm(x, weight, normed);
    run(cann::aclnnRotaryPositionEmbedding, normed, cosines, sines, neighbours_mode, y);
  }
  return true;
}

bool attention(const op::Attention& op, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& bias,
               const Tensor& y, const Tensor& log_sum_exp) {
  constexpr int64_t most_tokens = 1'000'000;
  constexpr int64_t statistic_lanes = 8;  // each row's maximum and sum come in this many
  const int64_t keys = k.size(1) + op.last_key_copies - 1;
  // The operator's own bias would have to be rounded to q's type.
  if (bias || q.size(3) > 512 || q.size(2) > 256 || std::max(q.size(1), keys) > most_tokens) return false;

  const Shape rows{q.size(0), q.size(2), q.size(1), statistic_lanes};
  const Tensor peaks = f32_temporary(rows, q);
  const Tensor sums = f32_temporary(rows, q);
  const auto all_of = [&](const Tensor& x) { return contiguous(repeat_last(x, 1, op.last_key_copies)); };
  run(cann::aclnnFlashAttentionScore, contiguous(q), all_of(k), all_of(v), /*bias*/ {}, /*dropout*/ {}, /*padding*/ {},
      /*mask*/ {}, /*prefix*/ {}, op.scale, /*kept share*/ 1, /*keys before*/ INT32_MAX, /*and after*/ INT32_MAX,
      q.size(2), "BSND", /*precision*/ 0, /*sparsity*/ 0, peaks, sums, /*unused*/ Tensor({{0}, q.dtype()}, q.device()),
      y);
  if (log_sum_exp) {
    const Tensor logs = temporary_like(log_sum_exp);
    run(cann::aclnnLog, sums.select(-1, 0), logs);
    run(cann::aclnnAdd, peaks.select(-1, 0), logs, 1, log_sum_exp);
  }
  return true;
}

}  // namespace

std::vector<std::string_view> add_fused_kernels(KernelTable& table) {
  std::vector<std::string_view> composed;
  const auto add = [&]<class Result, class Op, class... Tensors>(Result (*kernel)(const Op&, Tensors...),
                                                                 const auto&... needs) {
    (is_installed(needs) && ...) ? table.add(kernel) : composed.push_back(Op::name);
  };
  add(layer_norm, cann::aclnnLayerNorm);
  add(norm_modulate, cann::aclnnLayerNorm);
  add(group_norm, cann::aclnnGroupNorm);
  add(rms_norm, cann::aclnnRmsNorm);
  add(qk_norm_rotate, cann::aclnnRmsNorm, cann::aclnnRotaryPositionEmbedding);
  add(attention, cann::aclnnFlashAttentionScore);
  return composed;
}

}  // namespace upslope::ascend
