#include "upslope/ops/mlp.h"

#include "upslope/core/copy.h"
#include "upslope/core/dispatch.h"
#include "upslope/core/product_attributes.h"
#include "upslope/ops/activation.h"
#include "upslope/ops/checks.h"
#include "upslope/ops/linear.h"
#include "upslope/ops/linear_training.h"
#include "upslope/ops/tape.h"

namespace upslope {
namespace op {

static Spec infer_glu(const Tensor& x, const Tensor& gate, const Tensor& up) {
  require_rank("gate", gate, 2, "inner, in");
  require_shape("gate", gate, {gate.size(0), x.size(1)}, x);
  require_shape("up", up, gate.shape(), gate);
  return {{x.size(0), gate.size(0)}, x.dtype()};
}

static Specs<3> infer(const LinearGlu& /*op*/, const Tensor& x, const Tensor& gate, const Tensor& up) {
  const Spec y = infer_glu(x, gate, up);
  return {y, y, y};
}

static double flops(const LinearGlu& /*op*/, const Tensor& x, const Tensor& gate, const Tensor& /*up*/) {
  return 4.0 * static_cast<double>(x.count()) * static_cast<double>(gate.size(0));
}

static std::array<Tensor, 3> compose(const LinearGlu& op, const Tensor& x, const Tensor& gate, const Tensor& up) {
  const Tensor a = linear(x, gate, {});
  const Tensor b = linear(x, up, {});
  return {activate(a, b, {op.curve}), a, b};
}

static Specs<2> infer(const LinearSwiGluBackward& /*op*/, const Tensor& dh, const Tensor& x, const Tensor& gate,
                      const Tensor& up) {
  require_spec("dh", dh, infer_glu(x, gate, up), x);
  return {dh.spec(), dh.spec()};
}

static double flops(const LinearSwiGluBackward& /*op*/, const Tensor& /*dh*/, const auto&... factors) {
  return flops(LinearGlu{Curve::silu}, factors...);
}

static std::array<Tensor, 2> compose(const LinearSwiGluBackward& /*op*/, const Tensor& dh, const Tensor& x,
                                     const Tensor& gate, const Tensor& up) {
  return activate_backward(dh, linear(x, gate, {}), linear(x, up, {}), {Curve::silu});
}

static Specs<3> infer(const ActivatedLinearBackward& /*op*/, const Tensor& dy, const Tensor& weight, const Tensor& a,
                      const Tensor& b) {
  require_spec("a", a, {{dy.size(0), weight.size(1)}, dy.dtype()}, dy);
  if (!b) return {a.spec()};
  require_spec("b", b, a.spec(), a);
  return {a.spec(), a.spec(), a.spec()};
}

static double flops(const ActivatedLinearBackward& /*op*/, const Tensor& dy, const Tensor& weight,
                    const auto&... /*factors*/) {
  return 2.0 * static_cast<double>(dy.count()) * static_cast<double>(weight.size(1));
}

static std::array<Tensor, 3> compose(const ActivatedLinearBackward& op, const Tensor& dy, const Tensor& weight,
                                     const Tensor& a, const Tensor& b) {
  const auto [da, db] = activate_backward(linear(dy, weight.transpose(0, 1), {}), a, b, {op.curve});
  return {da, db, b ? activate(a, b, {op.curve}) : b};
}

}  // namespace op

std::array<Tensor, 3> linear_glu(const Tensor& x, const Tensor& gate, const Tensor& up, op::Curve curve) {
  return dispatch(op::LinearGlu{curve}, x, gate, up);
}

std::array<Tensor, 3> activated_linear_backward(const Tensor& dy, const Tensor& weight, const Tensor& a,
                                                const Tensor& b, op::Curve curve) {
  return dispatch(op::ActivatedLinearBackward{curve}, dy, weight, a, b);
}

Tensor linear_after_gelu(const Tensor& y, const Tensor& z, const Tensor& weight, const Tensor& bias,
                         const Tensor& residual) {
  Tape* tape = Tape::following({z});
  if (tape == nullptr) return linear(y, weight, bias, {.residual = residual});
  const Tape::Pause pause;
  Tensor result = linear(y, weight, bias, {.residual = residual});
  tape->record(std::array{z, weight, bias, y, residual}, {&result, 1}, 0b1011, [](BackwardContext& ctx) {
    const Tensor dy = as_rows(ctx.gradient());
    const Tensor dz = activated_linear_backward(dy, ctx.input(1), as_rows(ctx.input(0)), {}, op::Curve::gelu_tanh)[0];
    ctx.give(0, dz.reshape(ctx.input(0).shape()));
    give_parameter_gradients(ctx, dy, ctx.input(3), 1, 2);
    ctx.give(4, ctx.gradient());
  });
  return result;
}

Tensor frozen_swiglu(Tape& tape, const Tensor& x, const Tensor& weight, bool is_read) {
  const Tape::Pause pause;
  const Spec both{{as_rows(x).size(0), weight.size(0)}, x.dtype()};
  const Tensor products = is_read ? Tensor(both, x.device()) : Tensor();
  Tensor y({x.shape().with(-1, weight.size(0) / 2), x.dtype()}, x.device());
  if (is_read) {
    const auto [gate, up] = weight.chunk<2>(0);
    const auto [a, b] = products.chunk<2>(1);
    dispatch_into(std::array{as_rows(y), a, b}, op::LinearGlu{op::Curve::silu}, as_rows(x), gate, up);
  }
  tape.record(std::array{x, weight, products}, {&y, 1}, is_read ? 0b110 : 0b011, [both](BackwardContext& ctx) {
    const Tensor dh = as_rows(ctx.gradient());
    const Tensor dproducts(both, dh.device());
    if (const Tensor saved = ctx.input(2)) {
      const auto [a, b] = saved.chunk<2>(1);
      activate_backward(dh, a, b, {op::Curve::silu}, dproducts.chunk<2>(1));
    } else {
      const auto [gate, up] = ctx.input(1).chunk<2>(0);
      dispatch_into(dproducts.chunk<2>(1), op::LinearSwiGluBackward{}, dh, as_rows(ctx.input(0)), gate, up);
    }
    ctx.give(0, linear(dproducts.reshape(ctx.input(0).shape().with(-1, both.shape[1])), ctx.input(1).transpose(0, 1),
                       {}, {.residual = ctx.take(0)}));
  });
  return y;
}

Tensor gated_mlp(const Tensor& x, const Tensor& gate, const Tensor& up, const Tensor& down, op::Curve curve) {
  Tape* tape = Tape::following({x, gate, up, down});
  const Tape::Pause pause;
  const auto [inner, a, b] = linear_glu(as_rows(x), gate, up, curve);
  Tensor y = linear(inner, down, {}).reshape(x.shape().with(-1, down.size(0)));
  if (tape == nullptr) return y;
  tape->record(std::array{x, gate, up, down, a, b}, {&y, 1}, 0b11'1111, [curve](BackwardContext& ctx) {
    const Tensor dy = as_rows(ctx.gradient());
    auto [da, db, again] = activated_linear_backward(dy, ctx.input(3), ctx.input(4), ctx.input(5), curve);
    give_parameter_gradients(ctx, dy, std::exchange(again, {}), 3);
    give_parameter_gradients(ctx, da, ctx.input(0), 1);
    give_parameter_gradients(ctx, db, ctx.input(0), 2);
    if (!ctx.wants(0)) return;
    const Tensor through_gate = linear(da, ctx.input(1).transpose(0, 1), {});
    ctx.give(0, linear(db, ctx.input(2).transpose(0, 1), {}, {.residual = through_gate}).reshape(ctx.input(0).shape()));
  });
  return y;
}

}  // namespace upslope
