#include "upslope/ops/elementwise.h"

#include "upslope/core/dispatch.h"
#include "upslope/ops/checks.h"

namespace upslope {
namespace op {

static Spec infer(const Unary& /*op*/, const Tensor& x) {
  require_floating("x", x);
  return x.spec();
}

static Spec infer(const Binary& /*op*/, const Tensor& a, const Tensor& b) {
  require_floating("a", a);
  require_spec("b", b, a.spec(), a);
  return a.spec();
}

}  // namespace op

namespace {

Tensor binary(BinaryFunction function, const Tensor& a, const Tensor& b) {
  const Shape shape = broadcast(a.shape(), b.shape());
  return dispatch(op::Binary{function}, a.expand(shape), b.expand(shape));
}

}  // namespace

Tensor affine(const Tensor& x, float scale, float shift) {
  return dispatch(op::Unary{UnaryFunction::affine, scale, shift}, x);
}
Tensor clamp(const Tensor& x, float low, float high) { return dispatch(op::Unary{UnaryFunction::clamp, low, high}, x); }
Tensor exp(const Tensor& x) { return dispatch(op::Unary{UnaryFunction::exp}, x); }
Tensor log(const Tensor& x) { return dispatch(op::Unary{UnaryFunction::log}, x); }
Tensor rsqrt(const Tensor& x) { return dispatch(op::Unary{UnaryFunction::rsqrt}, x); }

Tensor activate(const Tensor& x, Activation activation) {
  return activation == Activation::none ? x : dispatch(op::Unary{function_of(activation)}, x);
}

Tensor operator+(const Tensor& a, const Tensor& b) { return binary(BinaryFunction::add, a, b); }
Tensor operator-(const Tensor& a, const Tensor& b) { return binary(BinaryFunction::subtract, a, b); }
Tensor operator*(const Tensor& a, const Tensor& b) { return binary(BinaryFunction::multiply, a, b); }
Tensor operator/(const Tensor& a, const Tensor& b) { return binary(BinaryFunction::divide, a, b); }

}  // namespace upslope
