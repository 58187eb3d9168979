#pragma once

// Sums over rows, in two stages and without atomics, so that they come out the same each time.

#include "cuda/elements.cuh"

namespace upslope::cuda {

/// Gives the block's first `lanes` threads the sum over all threads a multiple of `lanes` further on. `lanes` is a
/// power of two. The block is that many threads or else `block_threads`, and every thread must take part.
__device__ inline void sum_down(Octet& values, int lanes) {
  __shared__ float shared[octet_size][block_threads / 2];
  const auto thread = static_cast<int>(threadIdx.x);
#pragma unroll 1
  for (int half = block_threads / 2; half >= lanes; half /= 2) {
    __syncthreads();  // the last round's readers
    if (thread >= half && thread < 2 * half) {
      for (int i = 0; i < octet_size; ++i) shared[i][thread - half] = values.at[i];
    }
    __syncthreads();
    if (thread < half) {
      for (int i = 0; i < octet_size; ++i) values.at[i] += shared[i][thread];
    }
  }
}

/// The second stage: fp32 `parts` [batch, slices, width] into contiguous `sums` [batch, 1, width].
void sum_parts(const Tensor& parts, const Tensor& sums);

}  // namespace upslope::cuda
