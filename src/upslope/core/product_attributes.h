#pragma once

// GEMMs with a fused epilogue or reduction, described as in op_attributes.h. All have composed forms.

#include "upslope/core/training_attributes.h"

namespace upslope::op {

/// x [batch, tokens, in], its scales?, weight [2 * inner, in], its scales? -> y = silu(a) * b, where a and b are the
/// halves of x weight^T. The factors have scales if they are 8-bit, as in QuantizedLinear.
struct LinearSwiGlu {
  static constexpr std::string_view name = "linear_swiglu";
  using Tensors = Arity<4>;
  DType output;
};

/// x, its scales?, weight [3 * heads * dim, in] and its scales? as above, bias?, the fp32 QK norm's weights [dim] for q
/// and for k, fp32 rotation [tokens, dim / 2, 2] -> y = x weight^T + bias, with QkNormRotate applied to its first two
/// thirds.
struct LinearQkv {
  static constexpr std::string_view name = "linear_qkv";
  using Tensors = Arity<8>;
  float epsilon;
  DType output;
};

/// dy [rows, out], x [rows, in] -> dy^T x [out, in], and the fp32 sums of dy over the rows [1, 1, out].
struct LinearGradients {
  static constexpr std::string_view name = "linear_gradients";
  using Tensors = Arity<2, 2>;
};

/// x [rows, in], two weights [inner, in] -> curve(a) * b, and the products a and b, all [rows, inner].
struct LinearGlu {
  static constexpr std::string_view name = "linear_glu";
  using Tensors = Arity<3, 3>;
  Curve curve;
};

/// dh [rows, inner], x [rows, in], two weights [inner, in] -> da, db, for h = silu(a) * b. The products a and b are
/// computed again, and never stored.
struct LinearSwiGluBackward {
  static constexpr std::string_view name = "linear_swiglu_backward";
  using Tensors = Arity<4, 2>;
};

/// dy [rows, out], weight [out, inner], a and b? [rows, inner] -> da, db?, for y = h weight^T and h = curve(a) * b.
/// With b, the op also recomputes h, so that autograd need not save it for the weight's gradient.
struct ActivatedLinearBackward {
  static constexpr std::string_view name = "activated_linear_backward";
  using Tensors = Arity<4, 3>;
  Curve curve;
};

}  // namespace upslope::op
