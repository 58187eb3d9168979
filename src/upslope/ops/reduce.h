#pragma once

#include "upslope/core/tensor.h"

namespace upslope {

/// Each reduces the last axis, and keeps it with size 1.
Tensor row_sum(const Tensor& x);
Tensor row_mean(const Tensor& x);
Tensor row_max(const Tensor& x);

/// Waits for the device.
bool all_finite(const Tensor& x);

}  // namespace upslope
