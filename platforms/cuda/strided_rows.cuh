#pragma once

#include "upslope/core/tensor.h"

namespace upslope::cuda {

/// The rows of a [batch, tokens, heads, dim] tensor, or with no head, of a [batch, tokens, width] one.
template <class T>
struct StridedRows {
  T* data;
  int64_t strides[3] = {};

  explicit StridedRows(const Tensor& x) : data(x.data<T>()) {
    for (int axis = 0; axis < x.rank() - 1; ++axis) strides[axis] = x.stride(axis);
  }

  __device__ int64_t offset(int64_t sample, int64_t token, int64_t head) const {
    return (sample * strides[0]) + (token * strides[1]) + (head * strides[2]);
  }
  __device__ T* at(int64_t sample, int64_t token, int64_t head = 0) const { return data + offset(sample, token, head); }
};

}  // namespace upslope::cuda
