#pragma once

#include "upslope/core/lossy_attributes.h"
#include "upslope/core/tensor.h"

namespace upslope::cpu {

void pool_tokens(const op::PoolTokens& op, const Tensor& x, const Tensor& y);

}  // namespace upslope::cpu
