#pragma once

// Keys and values in 8 bits, laid out as the tensor cores read them from shared memory.

#include "cuda/hopper/attention.cuh"

namespace upslope::cuda::hopper {

/// 128 keys and their values, each with one scale. Rows are swizzled.
struct alignas(256) ByteTile {
  static constexpr int dim = 128;

  /// Keys are i8 with the mean key subtracted, which leaves the softmax unchanged. The last key pads the last tile.
  uint8_t keys[tile_keys][dim];
  /// fp8, with the keys in the order in which a thread holds their scores. The last eight rows are ones, so that the
  /// product sums the weights too. Every row is zero beyond the last key, which masks those.
  uint8_t values[dim + 8][tile_keys];
  float2 scales;
};

/// The ByteTiles [batch, heads, tiles] of aligned bf16 heads. Unless it is null, `value_scale` is raised to each
/// tile's.
Tensor to_byte_tiles(const Tensor& k, const Tensor& v, const Tensor& centre, float* value_scale);

}  // namespace upslope::cuda::hopper
