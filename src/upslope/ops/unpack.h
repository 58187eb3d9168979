#pragma once

#include "upslope/core/encoding.h"
#include "upslope/core/tensor.h"

namespace upslope {

/// Packed rows on a device, as op::Unpack takes them. Any of the scales may be absent.
struct PackedRows {
  Tensor bytes;
  Encoding encoding;
  Tensor row_scales{};
  Tensor block_scales{};
  int64_t rotation = 0;
  Tensor column_scales{};
};

/// Writes the dequantised rows to `into` [rows, values].
void unpack(const PackedRows& rows, const Tensor& into);

/// decode::rotate_groups in elementwise ops, for composed forms.
Tensor rotated_groups(Tensor x, int64_t group);

}  // namespace upslope
