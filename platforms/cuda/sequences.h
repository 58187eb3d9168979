#pragma once

// Packed sequences as cuDNN takes them, worked out on the card from cu_seqlens.

#include <vector>

#include "upslope/core/tensor.h"

namespace upslope::cuda {

/// Sizes are rounded up, so that batches of all shapes share a few of cuDNN's plans.
struct RaggedTensors {
  int64_t most_tokens;          // in all
  Tensor lengths;               // int32 [sequences]
  std::vector<Tensor> views;    // [sequences, heads, longest, ...], which give only bounds and strides
  std::vector<Tensor> offsets;  // of each view's sequences: 64-bit counts of elements, as int32 [sequences + 1, 2]
};

/// The queries' or the keys' side of a call.
struct Sequences {
  Tensor cu_seqlens;
  Tensor padded;
  Tensor others;    // the other side's cu_seqlens
  int64_t longest;  // a bound, or 0

  /// Of up to five tensors [tokens, heads, ...]. Lengths that do not fit stop the card with a message, as PyTorch's
  /// assertions do: the host never sees them.
  RaggedTensors ragged(const std::vector<Tensor>& tensors) const;
  /// Zeros the tokens of x [tokens, heads, dim] that attention does not write.
  void clear_gaps(const Tensor& x) const;
};

}  // namespace upslope::cuda
