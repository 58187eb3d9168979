#include "upslope/ops/activation.h"

#include <cmath>
#include <numbers>

#include "upslope/core/copy.h"
#include "upslope/core/dispatch.h"
#include "upslope/ops/checks.h"
#include "upslope/ops/elementwise.h"

namespace upslope {
namespace op {

// (1 + tanh(u)) / 2 is sigmoid(2u), and these are the coefficients of 2u.
constexpr float gelu_linear = 1.5957691F;
constexpr float gelu_cubic = 0.071354816F;

// The sigmoid is computed with tanh, since exp(-x) can overflow.
static Tensor logistic(const Tensor& x) { return affine(tanh(0.5F * x), 0.5F, 0.5F); }

static Tensor value_of(const Activate& op, const Tensor& x) {
  switch (op.curve) {
    case Curve::gelu_tanh: return activate(x, Activation::gelu_tanh);
    case Curve::gelu: return activate(x, Activation::gelu);
    case Curve::silu: return activate(x, Activation::silu);
    case Curve::sigmoid: return logistic(x);
    case Curve::relu: return clamp(x, 0, INFINITY);
    case Curve::squared_relu: return clamp(x, 0, INFINITY) * x;
    case Curve::clamped:
    case Curve::quick_gelu: break;
  }
  const Tensor m = op.curve == Curve::clamped ? clamp(x, -INFINITY, op.limit) : x;
  return (1 / op.sharpness) * activate(op.sharpness * m, Activation::silu);
}

static Tensor slope_of(const Activate& op, const Tensor& x) {
  // Returns the derivative of x * sigmoid(u), given x * du/dx.
  const auto gated = [](const Tensor& u, const Tensor& x_du) {
    const Tensor s = logistic(u);
    return s * (x_du * affine(s, -1, 1) + 1);
  };
  constexpr float root_half = std::numbers::sqrt2_v<float> / 2;
  switch (op.curve) {
    case Curve::gelu_tanh:
      return gated(x * affine(x * x, gelu_cubic, gelu_linear), x * affine(x * x, 3 * gelu_cubic, gelu_linear));
    case Curve::gelu:
      return affine(erf(root_half * x), 0.5F, 0.5F) +
             (root_half * std::numbers::inv_sqrtpi_v<float>)*x * exp(-0.5F * x * x);
    case Curve::silu: return gated(x, x);
    case Curve::sigmoid: return logistic(x) * logistic(-1 * x);
    case Curve::relu: return above(x, 0);
    case Curve::squared_relu: return 2 * clamp(x, 0, INFINITY);
    case Curve::clamped:
    case Curve::quick_gelu: break;
  }
  const Tensor u = op.sharpness * x;
  return op.curve == Curve::clamped ? gated(u, u) * affine(above(x, op.limit), -1, 1) : gated(u, u);
}

static Tensor factor_of(const Activate& op, const Tensor& b) {
  return op.curve == Curve::clamped ? clamp(b, -op.limit, op.limit) + 1 : b;
}

static Spec infer(const Activate& /*op*/, const Tensor& a, const Tensor& b) {
  require_floating("a", a);
  if (b) require_spec("b", b, a.spec(), a);
  return a.spec();
}

static Tensor compose(const Activate& op, const Tensor& a, const Tensor& b) {
  const Tensor curved = value_of(op, cast(a, DType::f32));
  return cast(b ? curved * factor_of(op, cast(b, DType::f32)) : curved, a.dtype());
}

static Specs<2> infer(const ActivateBackward& op, const Tensor& dy, const Tensor& a, const Tensor& b) {
  require_spec("dy", dy, infer(op.forward, a, b), a);
  return {a.spec(), b ? std::optional(b.spec()) : std::nullopt};
}

static std::array<Tensor, 2> compose(const ActivateBackward& op, const Tensor& dy, const Tensor& a, const Tensor& b) {
  const Activate& how = op.forward;
  const Tensor wide_dy = cast(dy, DType::f32);
  const Tensor wide_a = cast(a, DType::f32);
  const Tensor da = wide_dy * slope_of(how, wide_a);
  if (!b) return {cast(da, a.dtype()), Tensor()};
  const Tensor wide_b = cast(b, DType::f32);
  Tensor db = wide_dy * value_of(how, wide_a);
  if (how.curve == Curve::clamped) db = db * affine(above(wide_b, how.limit) + above(-1 * wide_b, how.limit), -1, 1);
  return {cast(da * factor_of(how, wide_b), a.dtype()), cast(db, a.dtype())};
}

static void backward(const Activate& op, BackwardContext& ctx) {
  const auto [da, db] = activate_backward(ctx.gradient(), ctx.input(0), ctx.input(1), op, {ctx.place(0), ctx.place(1)});
  ctx.give(0, da);
  ctx.give(1, db);
}

}  // namespace op

Tensor activate(const Tensor& a, const Tensor& b, const op::Activate& how, const Tensor& into) {
  return dispatch_into(into, how, a, b);
}

op::Curve curve_of(Activation activation) {
  if (activation == Activation::silu) return op::Curve::silu;
  return activation == Activation::gelu ? op::Curve::gelu : op::Curve::gelu_tanh;
}

std::array<Tensor, 2> activate_backward(const Tensor& dy, const Tensor& a, const Tensor& b, const op::Activate& how,
                                        const std::array<Tensor, 2>& into) {
  return dispatch_into(into, op::ActivateBackward{how}, dy, a, b);
}

}  // namespace upslope
