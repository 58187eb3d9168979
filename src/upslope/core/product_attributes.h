#pragma once

// GEMMs with a fused epilogue or reduction, described as in op_attributes.h. All have composed forms.

#include "upslope/core/training_attributes.h"

namespace upslope::op {

/// dy [rows, out], x [rows, in] -> dy^T x [out, in], and the fp32 sums of dy over the rows [1, 1, out].
struct LinearGradients {
  static constexpr std::string_view name = "linear_gradients";
  using Tensors = Arity<2, 2>;
};

/// x [rows, in], two weights [inner, in] -> curve(a) * b, and the products a? and b?, all [rows, inner].
struct LinearGlu {
  static constexpr std::string_view name = "linear_glu";
  using Tensors = Arity<3, 3>;
  Curve curve;
  bool wants_products = true;
};

/// dy [rows, out], weight [out, inner], a and b? [rows, inner] -> da, db?, for y = h weight^T and h = curve(a) * b.
/// With b, the op also recomputes h, so that autograd need not save it for the weight's gradient.
struct ActivatedLinearBackward {
  static constexpr std::string_view name = "activated_linear_backward";
  using Tensors = Arity<4, 3>;
  Curve curve;
};

}  // namespace upslope::op
