#include "upslope/ops/norm.h"

#include "upslope/core/copy.h"
#include "upslope/core/dispatch.h"
#include "upslope/ops/checks.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/reduce.h"

namespace upslope {
namespace {

Tensor unit_rms(const Tensor& x, float epsilon) {
  const Tensor wide = cast(x, DType::f32);
  return wide * rsqrt(row_mean(wide * wide) + epsilon);
}

Tensor standardised(const Tensor& x, float epsilon) {
  const Tensor wide = cast(x, DType::f32);
  return unit_rms(wide - row_mean(wide), epsilon);
}

}  // namespace

namespace op {

static Spec infer(const LayerNorm& /*op*/, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  require_floating("x", x);
  require_spec("weight", weight, {{x.size(-1)}, DType::f32}, x);
  require_spec("bias", bias, weight.spec(), x);
  return x.spec();
}

static Tensor compose(const LayerNorm& op, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  return cast(standardised(x, op.epsilon) * weight + bias, x.dtype());
}

static Spec infer(const NormModulate& /*op*/, const Tensor& x, const Tensor& scale, const Tensor& shift) {
  require_rank("x", x, 3, "batch, tokens, width");
  require_spec("scale", scale, {x.shape().with(1, 1), DType::f32}, x);
  require_spec("shift", shift, scale.spec(), x);
  return x.spec();
}

static Tensor compose(const NormModulate& op, const Tensor& x, const Tensor& scale, const Tensor& shift) {
  return cast(standardised(x, op.epsilon) * (scale + 1) + shift, x.dtype());
}

static Spec infer(const RmsNorm& /*op*/, const Tensor& x, const Tensor& weight) {
  require_floating("x", x);
  require_spec("weight", weight, {{x.size(-1)}, DType::f32}, x);
  return x.spec();
}

static Tensor compose(const RmsNorm& op, const Tensor& x, const Tensor& weight) {
  return cast(activate(unit_rms(x, op.epsilon) * weight, op.activation), x.dtype());
}

static Spec infer(const GroupNorm& op, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  require_rank("x", x, 3, "batch, pixels, channels");
  require(op.groups > 0 && x.size(2) % op.groups == 0, "the channels of x {} are not {} groups", x.shape(), op.groups);
  require_spec("weight", weight, {{x.size(2)}, DType::f32}, x);
  require_spec("bias", bias, weight.spec(), x);
  return x.spec();
}

static Tensor compose(const GroupNorm& op, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const Tensor by_group = x.unflatten(2, {op.groups, -1}).transpose(1, 2);
  const Tensor normed = standardised(cast(by_group, DType::f32).flatten(2, 3), op.epsilon);
  const Tensor by_pixel = normed.reshape(by_group.shape()).transpose(1, 2).flatten(2, 3);
  return cast(activate(by_pixel * weight + bias, op.activation), x.dtype());
}

static Specs<2> infer(const QkNormRotate& /*op*/, const Tensor& q, const Tensor& k, const Tensor& q_weight,
                      const Tensor& k_weight, const Tensor& rotation) {
  require_rank("q", q, 4, "batch, tokens, heads, dim");
  require(q.size(3) % 2 == 0, "q is {}, but its last axis must be even", q.shape());
  require_spec("k", k, q.spec(), q);
  const bool is_by_head = q_weight.shape() == Shape{q.size(3)};
  require_spec("q_weight", q_weight, {{(is_by_head ? 1 : q.size(2)) * q.size(3)}, DType::f32}, q);
  require_spec("k_weight", k_weight, q_weight.spec(), q);
  if (rotation) require_spec("rotation", rotation, {{q.size(1), q.size(3) / 2, 2}, DType::f32}, q);
  return {q.spec(), q.spec()};
}

static std::array<Tensor, 2> compose(const QkNormRotate& op, const Tensor& q, const Tensor& k, const Tensor& q_weight,
                                     const Tensor& k_weight, const Tensor& rotation) {
  const auto norm_rotate = [&](const Tensor& x, const Tensor& weight) {
    const Tensor spans = weight.size(0) == x.size(3) ? x : x.flatten(2, 3);
    const Tensor normed = (unit_rms(spans, op.epsilon) * weight).reshape(x.shape());
    if (!rotation) return cast(normed, x.dtype());
    const auto [cosine, sine] = rotation.unsqueeze(1).chunk<2>(-1);
    const auto [a, b] = normed.unflatten(3, {-1, 2}).chunk<2>(-1);
    const Tensor turned = concatenate(std::array{a * cosine - b * sine, a * sine + b * cosine}, -1);
    return cast(turned.flatten(3, 4), x.dtype());
  };
  return {norm_rotate(q, q_weight), norm_rotate(k, k_weight)};
}

}  // namespace op

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, float epsilon) {
  return dispatch(op::LayerNorm{epsilon}, x, weight, bias);
}

Tensor norm_modulate(const Tensor& x, const Tensor& scale, const Tensor& shift, float epsilon) {
  return dispatch(op::NormModulate{epsilon}, x, scale, shift);
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, float epsilon, const RmsNormOptions& options) {
  return dispatch_into(options.into, op::RmsNorm{epsilon, options.activation}, x, weight);
}

Tensor group_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, int64_t groups, float epsilon,
                  Activation activation) {
  const Tensor pixels = x.unsqueeze(1).flatten(1, -2);
  return dispatch(op::GroupNorm{groups, epsilon, activation}, pixels, weight, bias).reshape(x.shape());
}

std::array<Tensor, 2> qk_norm_rotate(const Tensor& q, const Tensor& k, const Tensor& q_weight, const Tensor& k_weight,
                                     const Tensor& rotation, float epsilon, const std::array<Tensor, 2>& into) {
  return dispatch_into(into, op::QkNormRotate{epsilon}, q, k, q_weight, k_weight, rotation);
}

}  // namespace upslope
