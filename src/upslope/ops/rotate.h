#pragma once

#include "upslope/core/tensor.h"
#include "upslope/core/training_attributes.h"

namespace upslope {

/// The rotary embedding of x [batch, tokens, heads, dim]. The floating tables broadcast to [batch, tokens, pairs], and
/// get no gradient.
Tensor rotate(const Tensor& x, const Tensor& cosines, const Tensor& sines, const op::Rotate& how);

}  // namespace upslope
