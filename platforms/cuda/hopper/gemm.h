#pragma once

// One kernel serves every GEMM in bf16, int8 or fp8 whose result is rounded to bf16 before its epilogue.

#include <array>
#include <optional>
#include <span>

#include "upslope/core/tensor.h"
#include "upslope/core/training_attributes.h"

namespace upslope::cuda::hopper {

enum class Fusion : uint8_t {
  plain,                // There may be a GELU or a residual.
  to_fp8,               // There may be a GELU.
  rotary,               // The outputs are q, k and v, and the first two get a QK norm and RoPE.
  glu,                  // y = curve(a) * b, where a and b are the products with `weight` and with `up`.
  swiglu_gradient,      // The products are a SwiGLU's a and b, and y is a's gradient.
  activation_gradient,  // The product is the gradient of curve(a) or of curve(a) * b, and y is a's.
};

/// y = fusion((x weight^T * scales + bias) * gate). The tensors that a product lacks are absent.
struct Gemm {
  Fusion fusion = Fusion::plain;
  std::optional<op::Curve> curve{};
  float epsilon = 0;
  Tensor x{};       // [batch, tokens, depth]. In bf16, the weight may be stored transposed, and then x too.
  Tensor weight{};  // [outputs, depth]
  Tensor up{};
  Tensor x_scales{};
  Tensor weight_scales{};  // Those of `up` follow.
  Tensor bias{};
  Tensor gate{};
  std::array<Tensor, 2> others{};  // The residual; a and b; or the gradient of a SwiGLU.
  std::array<Tensor, 2> norm_weights{};
  Tensor rotation{};
  Tensor y_scales{};
  Tensor y{};
  /// More results: a GELU's input; a GLU's a and b; or b's gradient, and perhaps curve(a) * b.
  std::array<Tensor, 2> extras{};
  Tensor x_sums{};  // A transposed x's sums over the depth, which are a bias's gradient.
};

/// Returns whether there is a kernel for the product, and TMA can reach its tensors.
bool can_run(const Gemm& gemm);
bool have_one_kernel(const Gemm& first, const Gemm& second);

/// Returns the share of the card's time that one launch of these products would spend on wanted outputs. The rest is
/// lost to partial tiles and to the last wave.
double wave_efficiency(std::span<const Gemm> gemms);

/// Runs one product, or two. The second one's tiles go to the SMs that the first one's last wave leaves idle.
void launch(std::span<const Gemm> gemms);

}  // namespace upslope::cuda::hopper
