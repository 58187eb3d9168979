#pragma once

#include "cuda/elements.cuh"

namespace upslope::cuda {

/// Ends a QK norm and applies RoPE. `turns` holds the cosine and the sine for each of the vector's four pairs.
__device__ inline Vec8 norm_and_rotate(Vec8 x, float inverse, const Vec8& weights, const Vec8& turns) {
#pragma unroll
  for (int i = 0; i < vec8_size; i += 2) {
    const float a = x.at[i] * inverse * weights.at[i];
    const float b = x.at[i + 1] * inverse * weights.at[i + 1];
    x.at[i] = (a * turns.at[i]) - (b * turns.at[i + 1]);
    x.at[i + 1] = (a * turns.at[i + 1]) + (b * turns.at[i]);
  }
  return x;
}

}  // namespace upslope::cuda
