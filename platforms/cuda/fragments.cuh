#pragma once

// What the kernels on mma.sync and on wgmma share.

#include <cstdint>

namespace upslope::cuda {

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// In an accumulator, thread t of a warp holds rows t / 4 and t / 4 + 8 of the warp's 16. These return which of the two
// rows, and which column, each of its values is in.
__device__ inline int row_of(int value) { return (value / 2) % 2; }
__device__ inline int column_of(int value) {
  return (value / 4 * 8) + (static_cast<int>(threadIdx.x % 4) * 2) + (value % 2);
}

/// Returns the index within the warp's 16 of one of the thread's two rows.
__device__ inline int row_in_warp(int row) { return static_cast<int>(threadIdx.x % 32 / 4) + (8 * row); }

__device__ inline int lane() { return static_cast<int>(threadIdx.x % 32); }
__device__ inline int warp_in_block() { return static_cast<int>(threadIdx.x / 32); }

__device__ inline float fast_exp2(float x) {
  float y = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

}  // namespace upslope::cuda
