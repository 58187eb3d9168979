#pragma once

// Attention's tensors, as cuDNN can reach them.

#include "cuda/runtime.h"
#include "upslope/core/copy.h"

namespace upslope::cuda {

constexpr int64_t widest_head = 128;  // on every supported card

/// Whether cuDNN can reach x [batch, tokens, heads, dim] where it is.
inline bool is_reachable(const Tensor& x) {
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.size(axis) > 1 && x.stride(axis) == 0) return false;
  }
  return has_aligned_rows(x);
}

/// As [batch, heads, tokens, dim]: a view if it is reachable. cuDNN looks at the strides of axes of size 1 too.
inline Tensor by_head(const Tensor& x) {
  const Tensor stored = is_reachable(x) ? x : packed(x, x.dtype());
  Shape strides = stored.strides();
  for (int axis = 2; axis >= 0; --axis) {
    if (x.size(axis) == 1) strides[axis] = strides[axis + 1] * x.size(axis + 1);
  }
  return stored.strided(x.shape(), strides, stored.offset()).transpose(1, 2);
}

/// Where cuDNN writes a result that is wanted in `place`.
inline Tensor staged(const Tensor& place) { return is_reachable(place) ? place : Tensor(place.spec(), place.device()); }

inline void deliver(const Tensor& result, const Tensor& place) {
  if (result.data() != place.data()) copy(result, place);
}

}  // namespace upslope::cuda
