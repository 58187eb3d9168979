#include "upslope/ops/quantized.h"

#include <cmath>
#include <numbers>

#include "upslope/core/copy.h"
#include "upslope/core/dispatch.h"
#include "upslope/core/lossy_attributes.h"
#include "upslope/ops/checks.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/norm.h"
#include "upslope/ops/offers.h"
#include "upslope/ops/reduce.h"
#include "upslope/ops/unpack.h"

namespace upslope {
namespace op {

static void require_products(const Tensor& x, DType type, DType dtype) {
  require(can_quantize({&x.device(), dtype}, type), "{} has no {} products for {}", x.device().name(), type, dtype);
}

static void require_width(std::string_view name, const Tensor& x, int axis) {
  require(x.size(axis) > 0 && x.size(axis) % quantized_multiple == 0, "{} is {}, but {} is no multiple of {}", name,
          x.shape(), x.size(axis), quantized_multiple);
}

static void require_scales(std::string_view name, const Tensor& scales, const Tensor& x) {
  require_spec(name, scales, {x.shape().with(-1, 1), DType::f32}, x);
}

static void require_rotatable(Quantization to) {
  require(to.rotation == 0 || to.type == DType::i8, "{} rows cannot be rotated", to.type);
}

static Specs<2> infer(const Quantize& op, const Tensor& x) {
  require_floating("x", x);
  require_products(x, op.type, x.dtype());
  require_width("x", x, -1);
  return {Spec{x.shape(), op.type}, Spec{x.shape().with(-1, 1), DType::f32}};
}

static Specs<2> infer(const RotateQuantize& op, const Tensor& x) {
  require(is_rotation_group(op.group, x.size(-1)), "the group is {}, but must be a power of 4 that divides {}",
          op.group, x.size(-1));
  return infer(Quantize{DType::i8}, x);
}

static std::array<Tensor, 2> compose(const RotateQuantize& op, const Tensor& x) {
  return dispatch(Quantize{DType::i8}, cast(rotated_groups(cast(x, DType::f32), op.group), x.dtype()));
}

static Specs<2> infer(const QuantizeAbove& /*op*/, const Tensor& x, const Tensor& least) {
  if (least) require_scales("least", least, x);
  return infer(Quantize{DType::fp8}, x);
}

static Spec infer(const RowLengths& /*op*/, const Tensor& x, const Tensor& scales, const Tensor& line) {
  require(x.dtype() == DType::fp8, "x is {}, but must be fp8", x.dtype());
  require_width("x", x, -1);
  require_scales("x's scales", scales, x);
  if (line) require_spec("line", line, {{2}, DType::f32}, x);
  return scales.spec();
}

static Specs<2> infer(const NormQuantize& op, const Tensor& x, const Tensor& scale, const Tensor& shift) {
  require_rank("x", x, 3, "batch, tokens, width");
  require_spec("scale", scale, {x.shape().with(1, 1), DType::f32}, x);
  require_spec("shift", shift, scale.spec(), x);
  require_rotatable({op.type, op.rotation});
  return op.rotation == 0 ? infer(Quantize{op.type}, x) : infer(RotateQuantize{op.rotation}, x);
}

static std::array<Tensor, 2> compose(const NormQuantize& op, const Tensor& x, const Tensor& scale,
                                     const Tensor& shift) {
  const auto above_one = [&] { return op.scale_offset == 1 ? scale : scale + (op.scale_offset - 1); };
  const Tensor normed =
      op.centres ? norm_modulate(x, above_one(), shift, op.epsilon) : rms_modulate(x, scale, shift, op.epsilon);
  const auto [values, scales] = quantize(normed, {op.type, op.rotation});
  return {values, scales};
}

static Spec infer(const QuantizedLinear& op, const Tensor& x, const Tensor& x_scales, const Tensor& weight,
                  const Tensor& weight_scales, const Tensor& bias, const Tensor& gate, const Tensor& residual,
                  const Tensor& y_scales) {
  const bool fits = (weight.rank() == 2 && weight.size(1) == x.size(2)) || has_strips(weight, x.size(2));
  require(fits && weight.dtype() == x.dtype(), "weight is {} {}, but x needs {} [out, {}]", weight.dtype(),
          weight.shape(), x.dtype(), x.size(2));
  if (op.output == DType::fp8) {
    require(x.dtype() == DType::fp8 && !residual, "a result in fp8 needs factors in fp8, and no residual");
    require_scales("y's scales", y_scales, x);
  } else {
    require_products(x, x.dtype(), op.output);
  }
  require_width("weight", weight, 0);
  require_width("weight", weight, -1);
  const int64_t out = weight.size(0);
  const Spec y{x.shape().with(2, out), op.output};
  require_scales("x's scales", x_scales, x);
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

/// Reshapes x to [batch, tokens, last axis].
Tensor as_samples(const Tensor& x) { return !x || x.rank() == 3 ? x : x.unsqueeze(0).unsqueeze(0).flatten(1, -2); }

}  // namespace

bool can_quantize(Placement placement, DType type) {
  return (type == DType::i8 || type == DType::fp8) && is_floating(placement.dtype) &&
         offers(*placement.device, op::OffersQuantized{type, placement.dtype});
}

bool fits_quantized(int64_t in, int64_t out) {
  return in % op::quantized_multiple == 0 && out % op::quantized_multiple == 0;
}

Quantized quantize(const Tensor& x, Quantization to) {
  op::require_rotatable(to);
  const auto [values, scales] =
      to.rotation == 0 ? dispatch(op::Quantize{to.type}, x) : dispatch(op::RotateQuantize{to.rotation}, x);
  return {values, scales};
}

// An old code must be as likely to fall at one place between two new levels as at any other, since the rounding is then
// unbiased. A typical int8 code is 32, so a headroom of 1/32 moves it by a whole level. fp8's levels repeat with each
// octave. The golden ratio spreads the rows evenly from one such period to two.
Quantized quantize_to_new_levels(const Tensor& matrix, Quantization to) {
  const double period = to.type == DType::i8 ? 33.0 / 32 : 2;
  const int64_t rows = matrix.size(0);
  std::vector<float> factors(static_cast<size_t>(rows));
  for (int64_t row = 0; row < rows; ++row) {
    const double phase = std::fmod(static_cast<double>(row) * std::numbers::phi, 1);
    factors[row] = op::largest_of(to.type) * static_cast<float>(std::pow(period, 1 + phase));
  }
  const Tensor peaks = quantize(matrix, to).scales * Tensor::from_host(factors, {rows, 1}, matrix.device());
  // Extra columns set each row's scale. A group of equal values is its own rotation.
  const Tensor extra = cast(peaks, matrix.dtype()).expand({rows, std::max(to.rotation, op::quantized_multiple)});
  const auto [values, scales] = quantize(concatenate(std::array{matrix, extra}, 1), to);
  return {contiguous(values.narrow(1, 0, matrix.size(1))), scales};
}

Quantized layer_norm_quantized(const Tensor& x, const Tensor& weight, const Tensor& bias, float epsilon,
                               Quantization to) {
  const Tensor samples = as_samples(x);
  const Shape shape = samples.shape().with(1, 1);
  const auto [values, scales] = dispatch(op::NormQuantize{to.type, epsilon, 0, true, to.rotation}, samples,
                                         weight.expand(shape), bias.expand(shape));
  return Quantized{values, scales}.reshape(x.shape());
}

Quantized norm_modulate_quantized(const Tensor& x, const Tensor& scale, const Tensor& shift, float epsilon,
                                  Quantization to) {
  const auto [values, scales] = dispatch(op::NormQuantize{to.type, epsilon, 1, true, to.rotation}, x, scale, shift);
  return {values, scales};
}

Quantized rms_modulate_quantized(const Tensor& x, const Tensor& scale, const Tensor& shift, float epsilon,
                                 Quantization to) {
  const auto [values, scales] = dispatch(op::NormQuantize{to.type, epsilon, 0, false, to.rotation}, x, scale, shift);
  return {values, scales};
}

Tensor linear(const Quantized& x, const Quantized& weight, const Tensor& bias, const Epilogue& epilogue, DType output) {
  require(!epilogue.into || epilogue.into.rank() <= 3 || epilogue.into.is_contiguous(),
          "quantized_linear: a place {} of more than three axes must be contiguous", epilogue.into.shape());
  const Tensor y = dispatch_into(as_samples(epilogue.into), op::QuantizedLinear{epilogue.activation, output},
                                 as_samples(x.values), as_samples(x.scales), weight.values, weight.scales, bias,
                                 epilogue.gate, as_samples(epilogue.residual), Tensor());
  return epilogue.into ? epilogue.into : y.reshape(x.values.shape().with(-1, y.size(2)));
}

Tensor output_bound_of(const Quantized& weight, const Tensor& bias) {
  const Tensor longest = row_max(dispatch(op::RowLengths{}, weight.values, weight.scales, Tensor()).flatten(0, 1));
  const Tensor offsets = bias ? cast(bias, DType::f32) : zeros(longest.spec(), longest.device());
  return (1 / op::largest_of(DType::fp8)) * concatenate(std::array{longest, sqrt(row_max(offsets * offsets))}, 0);
}

Tensor bounding_scales(const Quantized& x, const Tensor& reach) {
  return dispatch(op::RowLengths{}, x.values, x.scales, reach);
}

Quantized linear_in_fp8(const Quantized& x, const Quantized& weight, const Tensor& bias, Activation activation,
                        const Quantized& place) {
  require(!place.values || place.values.rank() <= 3, "quantized_linear: a place {} in fp8 has more than three axes",
          place.values.shape());
  const Tensor y = dispatch_into(as_samples(place.values), op::QuantizedLinear{activation, DType::fp8},
                                 as_samples(x.values), as_samples(x.scales), weight.values, weight.scales, bias,
                                 Tensor(), Tensor(), as_samples(place.scales));
  return {place.values ? place.values : y.reshape(x.values.shape().with(-1, y.size(2))), place.scales};
}

Quantized quantize_to_fp8(const Tensor& x, const Fp8Place& place) {
  const auto [values, scales] =
      dispatch_into(std::array{place.values, Tensor()}, op::QuantizeAbove{}, x, place.least_scales);
  return {values, scales};
}

}  // namespace upslope
