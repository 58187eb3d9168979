#include "ascend/kernels.h"
#include "ascend/operators.h"
#include "upslope/core/copy.h"

namespace upslope::ascend {
namespace {

// These chips give no fp32 result from 16-bit factors, so the factors are widened.
void matmul(const op::Matmul& /*op*/, const Tensor& a, const Tensor& b, const Tensor& y) {
  run(cann::aclnnBatchMatMul, cast(a, y.dtype()), cast(b, y.dtype()), y, cann::keep_type);
}

void linear(const op::Linear& op, const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& gate,
            const Tensor& residual, const Tensor& y) {
  const Tensor columns = cast(weight, x.dtype()).transpose(0, 1);
  with_epilogue(op.activation, gate, residual, y, [&](const Tensor& product) {
    if (bias) {
      run(cann::aclnnAddmm, cast(bias, x.dtype()), as_rows(x), columns, 1, 1, product, cann::keep_type);
    } else {
      run(cann::aclnnMm, as_rows(x), columns, product, cann::keep_type);
    }
  });
}

Status try_convolve(const op::Convolution& op, const Tensor& x, const Tensor& weight, const Tensor& bias,
                    const Tensor& y, cann::CubeMath maths) {
  const Shape stride{op.stride[0], op.stride[1], op.stride[2]};
  const Shape padding{op.padding[0], op.padding[1], op.padding[2]};
  return try_run(cann::aclnnConvolution, Volume{x}, Volume{weight}, bias, stride, padding, /*dilation*/ Shape{1, 1, 1},
                 /*transposed*/ false, Shape{0, 0, 0}, /*groups*/ 1, Volume{y}, maths);
}

/// Some releases convolve fp32 only as HF32, which drops half of the mantissa. Each factor is split into a head that
/// HF32 holds exactly and a small rest, and three products give fp32's precision back.
void convolve_in_parts(const op::Convolution& op, const Tensor& x, const Tensor& weight, const Tensor& bias,
                       const Tensor& y) {
  const auto split = [](const Tensor& whole) {
    const Tensor head = cast(cast(whole, DType::bf16), DType::f32);
    const Tensor rest = temporary_like(whole);
    run(cann::aclnnSub, whole, head, 1, rest);
    return std::array{head, rest};
  };
  const auto product = [&](const Tensor& a, const Tensor& b, const Tensor& offsets) {
    Tensor part = temporary_like(y);
    check(try_convolve(op, a, b, offsets, part, cann::allow_hf32), cann::aclnnConvolution.plan.name);
    return part;
  };
  const auto [x_head, x_rest] = split(x);
  const auto [weight_head, weight_rest] = split(weight);
  const Tensor small = temporary_like(y);
  run(cann::aclnnAdd, product(x_rest, weight, {}), product(x_head, weight_rest, {}), 1, small);
  run(cann::aclnnAdd, product(x_head, weight_head, bias), small, 1, y);
}

void convolution(const op::Convolution& op, const Tensor& x, const Tensor& weight, const Tensor& bias,
                 const Tensor& residual, const Tensor& y) {
  const Tensor filters = cast(weight, x.dtype());
  const Tensor offsets = cast(bias, x.dtype());
  const Tensor product = residual ? temporary_like(y) : y;
  const Status status = try_convolve(op, x, filters, offsets, product, cann::keep_type);
  if (status == cann::invalid_argument && x.dtype() == DType::f32) {
    recent_error();
    convolve_in_parts(op, x, filters, offsets, product);
  } else {
    check(status, cann::aclnnConvolution.plan.name);
  }
  if (residual) run(cann::aclnnAdd, residual, product, 1, y);
}

}  // namespace

void with_epilogue(Activation activation, const Tensor& gate, const Tensor& residual, const Tensor& y,
                   const std::function<void(const Tensor&)>& multiply) {
  const bool activates = activation != Activation::none;
  const Tensor activated = residual ? temporary_like(y) : y;
  const Tensor product = activates ? temporary_like(y) : activated;
  multiply(as_rows(product));
  if (activates) unary({function_of(activation)}, product, activated);
  if (gate) {
    run(cann::aclnnAddcmul, residual, activated, cast(gate, y.dtype()), 1, y);  // mixed types would all be widened
  } else if (residual) {
    run(cann::aclnnAdd, residual, activated, 1, y);
  }
}

void add_product_kernels(KernelTable& table) {
  table.add(matmul);
  table.add(linear);
  table.add(convolution);
}

}  // namespace upslope::ascend
