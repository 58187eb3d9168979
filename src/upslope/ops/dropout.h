#pragma once

#include "upslope/core/tensor.h"

namespace upslope {

/// residual + dropout(x), where the residual may be absent. A seed drops the same elements on every device.
Tensor dropout(const Tensor& x, float rate, uint64_t seed, const Tensor& residual = {});

}  // namespace upslope
