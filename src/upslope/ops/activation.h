#pragma once

#include "upslope/core/tensor.h"
#include "upslope/core/training_attributes.h"

namespace upslope {

/// curve(a) * b, where b may be absent: SwiGLU, GeGLU and their kin.
Tensor activate(const Tensor& a, const Tensor& b, const op::Activate& how);

/// The same function as a curve. There is none for Activation::none.
op::Curve curve_of(Activation activation);

/// da and db, perhaps in places.
std::array<Tensor, 2> activate_backward(const Tensor& dy, const Tensor& a, const Tensor& b, const op::Activate& how,
                                        const std::array<Tensor, 2>& into = {});

}  // namespace upslope
