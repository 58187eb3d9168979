#pragma once

#include "upslope/core/tensor.h"
#include "upslope/core/training_attributes.h"

namespace upslope {

/// Returns curve(a) * b, as in SwiGLU and GeGLU. b is optional.
Tensor activate(const Tensor& a, const Tensor& b, const op::Activate& how, const Tensor& into = {});

/// Converts an Activation, which must not be Activation::none, to its Curve.
op::Curve curve_of(Activation activation);

/// Returns da and db, written to `into` if that is given.
std::array<Tensor, 2> activate_backward(const Tensor& dy, const Tensor& a, const Tensor& b, const op::Activate& how,
                                        const std::array<Tensor, 2>& into = {});

}  // namespace upslope
