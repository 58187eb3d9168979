#include "upslope/ops/quantized.h"

#include "upslope/core/dispatch.h"
#include "upslope/core/lossy_attributes.h"
#include "upslope/ops/checks.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/norm.h"
#include "upslope/ops/offers.h"

namespace upslope {
namespace op {

static void require_products(const Tensor& x, DType type, DType dtype) {
  require(can_quantize({&x.device(), dtype}, type), "{} has no {} products for {}", x.device().name(), type, dtype);
}

static void require_width(std::string_view name, const Tensor& x, int axis) {
  require(x.size(axis) > 0 && x.size(axis) % quantized_multiple == 0, "{} is {}, but {} is no multiple of {}", name,
          x.shape(), x.size(axis), quantized_multiple);
}

static Specs<2> infer(const Quantize& op, const Tensor& x) {
  require_floating("x", x);
  require_products(x, op.type, x.dtype());
  require_width("x", x, -1);
  return {Spec{x.shape(), op.type}, Spec{x.shape().with(-1, 1), DType::f32}};
}

static Specs<2> infer(const NormQuantize& op, const Tensor& x, const Tensor& scale, const Tensor& shift) {
  require_rank("x", x, 3, "batch, tokens, width");
  require_spec("scale", scale, {x.shape().with(1, 1), DType::f32}, x);
  require_spec("shift", shift, scale.spec(), x);
  return infer(Quantize{op.type}, x);
}

static std::array<Tensor, 2> compose(const NormQuantize& op, const Tensor& x, const Tensor& scale,
                                     const Tensor& shift) {
  const Tensor above_one = op.scale_offset == 1 ? scale : scale + (op.scale_offset - 1);
  return dispatch(Quantize{op.type}, norm_modulate(x, above_one, shift, op.epsilon));
}

static Spec infer(const QuantizedLinear& op, const Tensor& x, const Tensor& x_scales, const Tensor& weight,
                  const Tensor& weight_scales, const Tensor& bias, const Tensor& gate, const Tensor& residual) {
  require(weight && weight.rank() == 2 && weight.size(1) == x.size(2) && weight.dtype() == x.dtype(),
          "weight is {} {}, but x needs {} [out, {}]", weight.dtype(), weight.shape(), x.dtype(), x.size(2));
  require_products(x, x.dtype(), op.output);
  require_width("weight", weight, 0);
  require_width("weight", weight, 1);
  const int64_t out = weight.size(0);
  const Spec y{x.shape().with(2, out), op.output};
  require_spec("x's scales", x_scales, {x.shape().with(2, 1), DType::f32}, x);
  require_spec("weight's scales", weight_scales, {{out, 1}, DType::f32}, x);
  if (bias) require_shape("bias", bias, {out}, x);
  if (gate) require_spec("gate", gate, {{x.size(0), 1, out}, DType::f32}, x);
  if (gate || residual) require_spec("residual", residual, y, x);
  return y;
}

static double flops(const QuantizedLinear& /*op*/, const Tensor& x, const Tensor& /*x_scales*/, const Tensor& weight,
                    const auto&... /*rest*/) {
  return 2.0 * static_cast<double>(x.count()) * static_cast<double>(weight.size(0));
}

}  // namespace op

namespace {

/// As [batch, tokens, last axis].
Tensor as_samples(const Tensor& x) { return !x || x.rank() == 3 ? x : x.unsqueeze(0).unsqueeze(0).flatten(1, -2); }

}  // namespace

bool can_quantize(Placement placement, DType type) {
  return (type == DType::i8 || type == DType::fp8) && is_floating(placement.dtype) &&
         offers(*placement.device, op::OffersQuantized{type, placement.dtype});
}

bool fits_quantized(int64_t in, int64_t out) {
  return in % op::quantized_multiple == 0 && out % op::quantized_multiple == 0;
}

Quantized quantize(const Tensor& x, DType type) {
  const auto [values, scales] = dispatch(op::Quantize{type}, x);
  return {values, scales};
}

Quantized layer_norm_quantized(const Tensor& x, const Tensor& weight, const Tensor& bias, float epsilon, DType type) {
  const Tensor samples = as_samples(x);
  const Shape shape = samples.shape().with(1, 1);
  const auto [values, scales] =
      dispatch(op::NormQuantize{type, epsilon, 0}, samples, weight.expand(shape), bias.expand(shape));
  return {values.reshape(x.shape()), scales.reshape(x.shape().with(-1, 1))};
}

Quantized norm_modulate_quantized(const Tensor& x, const Tensor& scale, const Tensor& shift, float epsilon,
                                  DType type) {
  const auto [values, scales] = dispatch(op::NormQuantize{type, epsilon, 1}, x, scale, shift);
  return {values, scales};
}

Tensor linear(const Quantized& x, const Quantized& weight, const Tensor& bias, const Epilogue& epilogue, DType output) {
  require(!epilogue.into || epilogue.into.rank() <= 3 || epilogue.into.is_contiguous(),
          "quantized_linear: a place {} of more than three axes must be contiguous", epilogue.into.shape());
  const Tensor y = dispatch_into(as_samples(epilogue.into), op::QuantizedLinear{epilogue.activation, output},
                                 as_samples(x.values), as_samples(x.scales), weight.values, weight.scales, bias,
                                 epilogue.gate, as_samples(epilogue.residual));
  return epilogue.into ? epilogue.into : y.reshape(x.values.shape().with(-1, y.size(2)));
}

}  // namespace upslope
