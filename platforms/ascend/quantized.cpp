// Matmuls in int8, and on the 950 in fp8.

#include <map>
#include <mutex>

#include "ascend/kernels.h"
#include "ascend/operators.h"
#include "upslope/core/copy.h"
#include "upslope/core/decode.h"
#include "upslope/core/lossy_attributes.h"

namespace upslope::ascend {
namespace {

// DynamicQuant takes no fp32.
bool offers_quantized(const op::OffersQuantized& question) {
  const bool has_fp8 = is_950() && is_installed(cann::aclnnQuantMatmulV5);
  return question.dtype != DType::f32 && (question.type == DType::i8 || has_fp8);
}

void quantize(const op::Quantize& /*op*/, const Tensor& x, const Tensor& values, const Tensor& scales) {
  run(cann::aclnnDynamicQuant, as_rows(x), /*smoothing*/ {}, as_rows(values), scales.flatten(0, -1));
}

/// Returns ConvRot's matrix, which is made once and lasts as long as its device. It lies outside the memory pool, where
/// it would keep a job's whole reservation from going back to the driver.
Tensor hadamard_matrix(int64_t side, DType dtype, Device& device) {
  static std::mutex mutex;
  static std::map<std::tuple<const Device*, DType, int64_t>, Tensor> made;
  const std::scoped_lock lock(mutex);
  Tensor& kept = made[{&device, dtype, side}];
  if (kept) return kept;
  std::vector<float> values(static_cast<size_t>(side * side));
  for (int64_t i = 0; i < side; ++i) values[(i * side) + i] = 1;
  decode::rotate_groups(values, side);
  MemorySource& memory = device.pool().source();
  const std::shared_ptr<void> data(memory.allocate(memory.padded(values.size() * size_of(dtype))),
                                   [](void* /*data*/) {});
  const Tensor matrix({{side, side}, dtype}, device, data.get(), data);
  copy(Tensor::from_host(values, matrix.shape(), device), matrix);
  device.stream().synchronize();  // Other streams may read it next.
  kept = matrix;
  return kept;
}

/// The betas of CANN 9.1 have RotateQuant too, but with other parameters. So the release is detected by an operator
/// that it introduced. On the 950, RotateQuant gives no int8.
bool has_rotate_quant() {
  return !is_950() && is_installed(cann::aclnnRotateQuant) && find_symbol("aclnnAddLayerNormQuantV2") != nullptr;
}

void rotate_quantize(const op::RotateQuantize& op, const Tensor& x, const Tensor& values, const Tensor& scales) {
  const Tensor hadamard = hadamard_matrix(op.group, x.dtype(), x.device());
  const auto in_one_kernel = [&] {
    run(cann::aclnnRotateQuant, as_rows(x), hadamard, /*clamp*/ {}, /*axis*/ -1, "rint", /*scale by the maximum*/ 0,
        /*the type's maximum*/ 0, /*transpose*/ false, as_rows(values), scales.flatten(0, -1));
  };
  const bool fits = x.size(-1) >= 128 && x.size(-1) <= 16000 && op.group >= 16 && op.group <= 1024;
  if (fits && has_rotate_quant() && try_operators(in_one_kernel)) return;
  const Tensor groups = contiguous(x).reshape({x.count() / op.group, op.group});
  const Tensor rotated = temporary_like(groups);
  run(cann::aclnnMm, groups, hadamard, rotated, cann::keep_dtype);
  quantize({DType::i8}, rotated.reshape(x.shape()), values, scales);
}

// A minimum scale is passed only around matmuls that write fp8, which these chips do not have.
bool quantize_above(const op::QuantizeAbove& /*op*/, const Tensor& x, const Tensor& least, const Tensor& values,
                    const Tensor& scales) {
  if (!least) quantize({DType::fp8}, x, values, scales);
  return !least;
}

struct QuantizedOperands {
  Tensor x;  // [rows, in]
  Tensor x_scales;
  Tensor weight;  // [out, in], or in FRACTAL_NZ
  Tensor weight_scales;

  void multiply(const Tensor& bias, const Tensor& y) const {
    const auto with = [&](const auto& op, const Argument<cann::In>& rows) {
      run(op, x, rows, x_scales, weight_scales, /*y's scale*/ {}, /*zero points*/ {}, {}, {}, bias,
          /*transpose x*/ false,
          /*and the weight*/ true, /*groups*/ 0, y);
    };
    if (weight.rank() == 3 && try_operators([&] { with(cann::aclnnQuantMatmulWeightNz, NzWeight{weight, false}); }))
      return;
    const Tensor rows = contiguous(weight.flatten(1, -1));
    if (is_installed(cann::aclnnQuantMatmulV5)) {
      with(cann::aclnnQuantMatmulV5, rows);
    } else {
      run(cann::aclnnQuantMatmulV4, x, rows, weight_scales, /*zero points*/ {}, x_scales, bias, false, true, y);
    }
  }

  /// Returns false if the fused operator is missing, is switched off by tuning, or declines.
  bool multiply_with_gelu(const Tensor& bias, Activation activation, const Tensor& y) const {
    constexpr Path fused{"fused_gelu", op::QuantizedLinear::name, true};
    const bool is_nz = weight.rank() == 3;
    const auto& op = is_nz ? cann::aclnnFusedQuantMatmulWeightNz : cann::aclnnFusedQuantMatmul;
    const bool is_gelu = activation == Activation::gelu_tanh || activation == Activation::gelu;
    if (!is_gelu || is_950() || !is_installed(op) || !uses_path(fused, x)) return false;
    using InputArgument = Argument<cann::In>;
    return try_operators([&] {
      run(op, x, is_nz ? InputArgument(NzWeight{weight, true}) : InputArgument(contiguous(weight).transpose(0, 1)),
          x_scales, weight_scales,
          /*y's scale*/ {}, /*zero points*/ {}, {}, {}, bias, /*addend*/ {},
          activation == Activation::gelu ? "gelu_erf" : "gelu_tanh", /*groups*/ 0, y);
    });
  }
};

bool quantized_linear(const op::QuantizedLinear& op, const Tensor& x, const Tensor& x_scales, const Tensor& weight,
                      const Tensor& weight_scales, const Tensor& bias, const Tensor& gate, const Tensor& residual,
                      const Tensor& y_scales, const Tensor& y) {
  if (y_scales) return false;
  const auto as_vector = [](const Tensor& scales) { return contiguous(scales).flatten(0, -1); };
  const QuantizedOperands factors{as_rows(contiguous(x)), as_vector(x_scales), weight, as_vector(weight_scales)};
  const bool is_fp8 = x.dtype() == DType::fp8;
  // For fp8, CANN 9.0's document adds the bias before the scales and later ones add it after, so by default we add it
  // ourselves.
  const bool adds_later = is_fp8 && bias && !uses_path({"fused_bias", op::QuantizedLinear::name, false}, x);
  const bool widens = (is_fp8 && !adds_later) || bias.dtype() != y.dtype();
  const Tensor bias_values = contiguous(widens ? cast(bias, DType::f32) : bias);
  if (!residual && factors.multiply_with_gelu(bias_values, op.activation, as_rows(y))) return true;
  with_epilogue(op.activation, gate, residual, y, [&](const Tensor& product) {
    factors.multiply(adds_later ? Tensor() : bias_values, product);
    if (adds_later) run(cann::aclnnAdd, product, cast(bias, y.dtype()), 1, product);
  });
  return true;
}

}  // namespace

void add_quantized_kernels(KernelTable& table) {
  const bool has_product = is_installed(cann::aclnnQuantMatmulV5) || is_installed(cann::aclnnQuantMatmulV4);
  if (!has_product || !is_installed(cann::aclnnDynamicQuant)) return;
  table.add(offers_quantized);
  table.add(quantize);
  table.add(rotate_quantize);
  table.add(quantize_above);
  table.add(quantized_linear);
}

}  // namespace upslope::ascend
