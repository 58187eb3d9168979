#include "upslope/ops/fused_linear.h"

#include "upslope/core/copy.h"
#include "upslope/core/dispatch.h"
#include "upslope/core/product_attributes.h"
#include "upslope/ops/activation.h"
#include "upslope/ops/checks.h"
#include "upslope/ops/mlp.h"
#include "upslope/ops/norm.h"
#include "upslope/ops/tape.h"

namespace upslope {
namespace op {

/// Returns the spec of the plain product, whose outputs must be a multiple of `group`.
static Spec infer_product(const Quantized& x, const Quantized& weight, int64_t group, DType output) {
  require(x.values.rank() == 3, "x is {}, but must be [batch, tokens, in]", x.values.shape());
  const Shape matrix{round_up(weight.values.size(0), group), x.values.size(2)};
  require(weight.values.shape() == matrix, "weight is {}, but x {} needs {}", weight.values.shape(), x.values.shape(),
          matrix);
  if (is_floating(x.values.dtype()) && !x.scales) {
    require(x.values.dtype() == output, "x is {}, but the result is to be {}", x.values.dtype(), output);
  } else {
    require_spec("x's scales", x.scales, {x.values.shape().with(2, 1), DType::f32}, x.values);
    require_spec("weight's scales", weight.scales, {{weight.values.size(0), 1}, DType::f32}, x.values);
  }
  return {x.values.shape().with(2, weight.values.size(0)), output};
}

static Tensor plain_product(const Quantized& x, const Quantized& weight, const Tensor& bias, DType output) {
  return x.scales ? linear(x, weight, bias, {}, output) : linear(x.values, weight.values, bias);
}

static Spec infer(const LinearSwiGlu& op, const Tensor& x, const Tensor& x_scales, const Tensor& weight,
                  const Tensor& weight_scales) {
  return {infer_product({x, x_scales}, {weight, weight_scales}, 2, op.output).shape.with(2, weight.size(0) / 2),
          op.output};
}

static double flops(const LinearSwiGlu& /*op*/, const Tensor& x, const Tensor& /*x_scales*/, const Tensor& weight,
                    const auto&... /*rest*/) {
  return 2.0 * static_cast<double>(x.count()) * static_cast<double>(weight.size(0));
}

static Tensor compose(const LinearSwiGlu& op, const Tensor& x, const Tensor& x_scales, const Tensor& weight,
                      const Tensor& weight_scales) {
  const auto [a, b] = plain_product({x, x_scales}, {weight, weight_scales}, {}, op.output).chunk<2>(2);
  return activate(a, b, {Curve::silu});
}

static Spec infer(const LinearQkv& op, const Tensor& x, const Tensor& x_scales, const Tensor& weight,
                  const Tensor& weight_scales, const Tensor& bias, const Tensor& q_weight, const Tensor& k_weight,
                  const Tensor& rotation) {
  const int64_t dim = q_weight.count();
  require_spec("q_weight", q_weight, {{round_up(dim, 2)}, DType::f32}, x);
  require_spec("k_weight", k_weight, q_weight.spec(), x);
  require_spec("rotation", rotation, {{x.size(1), dim / 2, 2}, DType::f32}, x);
  if (bias) require_shape("bias", bias, {weight.size(0)}, x);
  return infer_product({x, x_scales}, {weight, weight_scales}, 3 * dim, op.output);
}

static double flops(const LinearQkv& /*op*/, const auto&... inputs) { return flops(LinearSwiGlu{}, inputs...); }

static Tensor compose(const LinearQkv& op, const Tensor& x, const Tensor& x_scales, const Tensor& weight,
                      const Tensor& weight_scales, const Tensor& bias, const Tensor& q_weight, const Tensor& k_weight,
                      const Tensor& rotation) {
  const Tensor heads =
      plain_product({x, x_scales}, {weight, weight_scales}, bias, op.output).unflatten(2, {-1, q_weight.size(0)});
  const auto [q, k, v] = heads.chunk<3>(2);
  const auto [queries, keys] = qk_norm_rotate(q, k, q_weight, k_weight, rotation, op.epsilon);
  return concatenate(std::array{queries, keys, v}, 2).flatten(2, 3);
}

}  // namespace op

Tensor linear_swiglu(const Quantized& x, const Quantized& weight, DType output, const Tensor& into, bool is_read) {
  if (Tape* const tape = Tape::following({x.values});
      tape != nullptr && !into && Tape::following({weight.values}) == nullptr)
    return frozen_swiglu(*tape, x.values, weight.values, is_read);
  return dispatch_into(into, op::LinearSwiGlu{output}, x.values, x.scales, weight.values, weight.scales);
}

Tensor linear_qkv(const Quantized& x, const Quantized& weight, const Tensor& bias, const QkNormRotation& then,
                  DType output, const Tensor& into) {
  return dispatch_into(into, op::LinearQkv{then.epsilon, output}, x.values, x.scales, weight.values, weight.scales,
                       bias, then.q_weight, then.k_weight, then.rotation);
}

}  // namespace upslope
