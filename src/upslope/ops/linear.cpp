#include "upslope/ops/linear.h"

#include "upslope/core/copy.h"
#include "upslope/core/dispatch.h"
#include "upslope/core/product_attributes.h"
#include "upslope/ops/activation.h"
#include "upslope/ops/checks.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/kept_results.h"
#include "upslope/ops/linear_training.h"
#include "upslope/ops/sums.h"
#include "upslope/ops/tape.h"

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

static void backward(const Matmul& /*op*/, BackwardContext& ctx) {
  const Tensor a = ctx.input(0);
  const Tensor dy = cast(ctx.gradient(), a.dtype());
  if (ctx.wants(0)) ctx.give(0, matmul(dy, ctx.input(1).transpose(1, 2), a.dtype()));
  if (ctx.wants(1)) ctx.give(1, matmul(a.transpose(1, 2), dy, a.dtype()));
}

static Spec infer(const GatedAdd& /*op*/, const Tensor& x, const Tensor& gate, const Tensor& residual) {
  require_rank("x", x, 3, "batch, tokens, width");
  require_spec("gate", gate, {x.shape().with(1, 1), DType::f32}, x);
  if (residual) require_spec("residual", residual, x.spec(), x);
  return x.spec();
}

static Tensor compose(const GatedAdd& /*op*/, const Tensor& x, const Tensor& gate, const Tensor& residual) {
  const Tensor gated = cast(x, DType::f32) * gate;
  return cast(residual ? cast(residual, DType::f32) + gated : gated, x.dtype());
}

static uint32_t saved(Saves<GatedAdd> /*op*/) { return 0b11; }

static void backward(const GatedAdd& /*op*/, BackwardContext& ctx) {
  const Tensor dy = ctx.gradient();
  if (ctx.wants(0)) ctx.give(0, gated_add(dy, ctx.input(1), ctx.take(0)));
  if (ctx.wants(1)) ctx.give(1, column_sum(dy, ctx.input(0)));
  ctx.give(2, dy);
}

static Spec infer(const Linear& /*op*/, const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& gate,
                  const Tensor& residual) {
  require_floating("x", x);
  require(x.size(-1) > 0, "the last axis of x {} is empty", x.shape());
  const bool is_in_strips = has_strips(weight, x.size(-1));
  if (!is_in_strips) require_rank("weight", weight, 2, "out, in");
  const int64_t out = weight.size(0);
  const Spec y{x.shape().with(-1, out), x.dtype()};
  require_shape("weight", weight, is_in_strips ? weight.shape() : Shape{out, x.size(-1)}, x);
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
  const Tensor columns = cast(weight.flatten(1, -1), x.dtype()).transpose(0, 1);
  Tensor y = matmul(as_rows(x).unsqueeze(0), columns.unsqueeze(0), DType::f32);
  y = y.reshape(x.shape().with(-1, weight.size(0)));
  if (bias) y = y + cast(bias, DType::f32);
  y = activate(y, op.activation);
  if (gate) y = y * gate;
  if (residual) y = y + cast(residual, DType::f32);
  return cast(y, x.dtype());
}

static uint32_t saved(Saves<Linear> /*op*/) { return 0b1011; }

static Specs<2> infer(const LinearGradients& /*op*/, const Tensor& dy, const Tensor& x) {
  require_spec("x", x, {{dy.size(0), x.size(1)}, dy.dtype()}, dy);
  return {Spec{{dy.size(1), x.size(1)}, dy.dtype()}, Spec{{1, 1, dy.size(1)}, DType::f32}};
}

static double flops(const LinearGradients& /*op*/, const Tensor& dy, const Tensor& x) {
  return 2.0 * static_cast<double>(dy.count()) * static_cast<double>(x.size(1));
}

static std::array<Tensor, 2> compose(const LinearGradients& /*op*/, const Tensor& dy, const Tensor& x) {
  return {matmul(dy.transpose(0, 1).unsqueeze(0), x.unsqueeze(0), dy.dtype()).select(0, 0),
          column_sum(dy.unsqueeze(0))};
}

static void give_linear_gradients(BackwardContext& ctx, const Tensor& dy) {
  const Tensor weight = ctx.input(1).flatten(1, -1);
  if (ctx.wants(0)) ctx.give(0, linear(dy, weight.transpose(0, 1), {}, {.residual = ctx.take(0)}));
  give_parameter_gradients(ctx, dy, ctx.input(0), 1, 2);
}

// Under autograd, linear() has already split off the activation, and a gate that requires a gradient.
static void backward(const Linear& /*op*/, BackwardContext& ctx) {
  give_linear_gradients(ctx, before_gate(ctx.gradient(), ctx.input(3)));
  ctx.give(4, ctx.gradient());
}

static Specs<2> infer(const LinearGelu& /*op*/, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const Spec y = infer(Linear{}, x, weight, bias, {}, {});
  return {y, y};
}

static double flops(const LinearGelu& /*op*/, const Tensor& x, const Tensor& weight, const Tensor& /*bias*/) {
  return flops(Linear{}, x, weight);
}

static std::array<Tensor, 2> compose(const LinearGelu& /*op*/, const Tensor& x, const Tensor& weight,
                                     const Tensor& bias) {
  const Tensor z = linear(x, weight, bias);
  return {activate(z, {}, {Curve::gelu_tanh}), z};
}

static uint32_t saved(Saves<LinearGelu> /*op*/) { return 0b10'011; }

static void backward(const LinearGelu& /*op*/, BackwardContext& ctx) {
  if (const Tensor dz = ctx.gradient(1)) give_linear_gradients(ctx, dz);
  if (const Tensor dy = ctx.gradient(0)) {
    give_linear_gradients(ctx, activate_backward(dy, ctx.output(1), {}, {Curve::gelu_tanh})[0]);
  }
}

}  // namespace op

Tensor matmul(const Tensor& a, const Tensor& b, DType output) { return dispatch(op::Matmul{output}, a, b); }

Tensor gated_add(const Tensor& x, const Tensor& gate, const Tensor& residual, const Tensor& into) {
  return dispatch_into(into, op::GatedAdd{}, x, gate, residual);
}

Tensor before_gate(const Tensor& dy, const Tensor& gate) { return gate ? gated_add(dy, gate, {}) : dy; }

bool has_fused_backward(const Epilogue& epilogue) {
  return epilogue.activation == Activation::none && Tape::following({epilogue.gate}) == nullptr;
}

bool is_left_out(const Epilogue& epilogue) {
  return Tape::is_recomputing() &&
         (epilogue.ends_block || (epilogue.is_costly && KeptResults::of_products() != nullptr));
}

Tensor apply_epilogue(Tensor y, const Epilogue& epilogue) {
  const auto& [activation, gate, residual, into, ends_block, is_costly] = epilogue;
  if (activation != Activation::none) y = activate(y, {}, {curve_of(activation)}, residual ? Tensor() : into);
  if (!residual) return y;
  if (gate) return gated_add(y, gate, residual, into);
  if (into) add(residual, y, into);
  return into ? into : residual + y;
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias, const Epilogue& epilogue) {
  const auto& [activation, gate, residual, into, ends_block, is_costly] = epilogue;
  if (!has_fused_backward(epilogue) && Tape::following({x, weight, bias, gate, residual, into}) != nullptr) {
    if (activation != Activation::gelu_tanh) return apply_epilogue(linear(x, weight, bias), epilogue);
    const std::array places{residual ? Tensor() : into, Tensor()};
    return apply_epilogue(dispatch_into(places, op::LinearGelu{}, x, weight, bias)[0],
                          {Activation::none, gate, residual, into});
  }
  const op::Linear op{activation};
  KeptResults* const kept = is_costly ? KeptResults::of_products() : nullptr;
  if (!is_left_out(epilogue)) {
    Tensor y = dispatch_into(into, op, x, weight, bias, gate, residual);
    if (kept != nullptr) kept->add(y);
    return y;
  }
  Tensor y = kept != nullptr ? kept->take_next() : into;
  if (!y) y = Tensor(infer(op, x, weight, bias, gate, residual), x.device());
  Tape::record_without_running(op, y, x, weight, bias, gate, residual);
  return y;
}

std::array<Tensor, 2> linear_gelu(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  if (Tape::following({x, weight, bias}) != nullptr) return dispatch(op::LinearGelu{}, x, weight, bias);
  return {linear(x, weight, bias, {.activation = Activation::gelu_tanh}), Tensor()};
}

void give_parameter_gradients(BackwardContext& ctx, const Tensor& dy, const Tensor& x, size_t weight,
                              std::optional<size_t> bias) {
  const Tensor rows = as_rows(dy);
  const bool wants_bias = bias && ctx.wants(*bias);
  if (const Tensor sums = ctx.sums(weight)) {
    add_product(sums, rows.transpose(0, 1), as_rows(x));
  } else if (ctx.wants(weight)) {
    const DType type = ctx.input(weight).dtype() == dy.dtype() ? dy.dtype() : DType::f32;
    if (wants_bias && type == dy.dtype()) {
      const auto [dweight, dbias] = dispatch(op::LinearGradients{}, rows, as_rows(x));
      ctx.give(weight, dweight);
      ctx.give(*bias, dbias.flatten(0, 2));
      return;
    }
    ctx.give(weight, matmul(rows.transpose(0, 1).unsqueeze(0), as_rows(x).unsqueeze(0), type).select(0, 0));
  }
  if (wants_bias) ctx.give(*bias, column_sum(rows.unsqueeze(0)).flatten(0, 2));
}

}  // namespace upslope
