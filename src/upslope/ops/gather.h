#pragma once

#include "upslope/core/tensor.h"

namespace upslope {

/// The rows of `table` [rows, width] that the int32 `indices` [...] name: [..., width].
Tensor gather(const Tensor& table, const Tensor& indices);

}  // namespace upslope
