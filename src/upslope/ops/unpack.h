#pragma once

#include "upslope/core/encoding.h"
#include "upslope/core/tensor.h"

namespace upslope {

/// Writes the values in the u8 rows `packed` to `into` [rows, values]. Each row is multiplied by its fp32 scale, unless
/// those are absent.
void unpack(const Tensor& packed, Encoding encoding, const Tensor& scales, const Tensor& into);

}  // namespace upslope
