#include "upslope/ops/linear.h"

#include "upslope/core/copy.h"
#include "upslope/core/dispatch.h"
#include "upslope/ops/checks.h"
#include "upslope/ops/elementwise.h"

namespace upslope {
namespace op {

static Spec infer(const Matmul& op, const Tensor& a, const Tensor& b) {
  require_rank("a", a, 3, "batch, m, k");
  require_rank("b", b, 3, "batch, k, n");
  require(a.size(2) > 0, "the last axis of a {} is empty", a.shape());
  require_spec("b", b, {{a.size(0), a.size(2), b.size(2)}, a.dtype()}, a);
  require(op.output == a.dtype() || op.output == DType::f32, "{} inputs cannot give {}", a.dtype(), op.output);
  return {a.shape().with(2, b.size(2)), op.output};
}

static double flops(const Matmul& /*op*/, const Tensor& a, const Tensor& b) {
  return 2.0 * static_cast<double>(a.count()) * static_cast<double>(b.size(2));
}

static Spec infer(const Linear& /*op*/, const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& gate,
                  const Tensor& residual) {
  require_floating("x", x);
  require(x.size(-1) > 0, "the last axis of x {} is empty", x.shape());
  require_rank("weight", weight, 2, "out, in");
  const int64_t out = weight.size(0);
  const Spec y{x.shape().with(-1, out), x.dtype()};
  require_shape("weight", weight, {out, x.size(-1)}, x);
  if (bias) require_shape("bias", bias, {out}, x);
  if (gate) {
    require_rank("a gated x", x, 3, "batch, tokens, in");
    require_spec("gate", gate, {{x.size(0), 1, out}, DType::f32}, x);
  }
  if (gate || residual) require_spec("residual", residual, y, x);
  return y;
}

static double flops(const Linear& /*op*/, const Tensor& x, const Tensor& weight, const auto&... /*epilogue*/) {
  return 2.0 * static_cast<double>(x.count()) * static_cast<double>(weight.size(0));
}

static Tensor compose(const Linear& op, const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& gate,
                      const Tensor& residual) {
  const Tensor columns = cast(weight, x.dtype()).transpose(0, 1);
  Tensor y = matmul(as_rows(x).unsqueeze(0), columns.unsqueeze(0), DType::f32);
  y = y.reshape(x.shape().with(-1, weight.size(0)));
  if (bias) y = y + cast(bias, DType::f32);
  y = activate(y, op.activation);
  if (gate) y = y * gate;
  if (residual) y = y + cast(residual, DType::f32);
  return cast(y, x.dtype());
}

}  // namespace op

Tensor matmul(const Tensor& a, const Tensor& b, DType output) { return dispatch(op::Matmul{output}, a, b); }

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias, const Epilogue& epilogue) {
  return dispatch_into(epilogue.into, op::Linear{epilogue.activation}, x, weight, bias, epilogue.gate,
                       epilogue.residual);
}

}  // namespace upslope
