#pragma once

#include "upslope/core/tensor.h"

namespace upslope::cuda {

/// y = a b, as op::Matmul, or of 8-bit factors into 32-bit sums. False where cuBLASLt has no kernel.
bool matrix_product(const Tensor& a, const Tensor& b, const Tensor& y);

}  // namespace upslope::cuda
