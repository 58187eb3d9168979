#pragma once

// Attention within sequences that lie one after another, in one call.

#include <array>

#include "upslope/core/tensor.h"
#include "upslope/core/training_attributes.h"

namespace upslope {

/// Where sequences lie on an axis of tokens. Both are int32 [sequences + 1].
struct Packing {
  Tensor cu_seqlens;
  Tensor padded;  // the same with each sequence's padding, and so where each starts
};

/// Whether the device of q has packed_attention for heads like its own, with no length read on the host.
bool can_attend_packed(const Tensor& q);

/// Whether it has it for this call, which gives the sequences' ends.
bool can_attend_packed_by_ends(const Tensor& q, const op::PackedAttention& how);

/// op::PackedAttention's y.
Tensor packed_attention(const std::array<Tensor, 3>& qkv, const Packing& queries, const Packing& keys,
                        const op::PackedAttention& how);

}  // namespace upslope
