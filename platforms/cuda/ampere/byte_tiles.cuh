#pragma once

// Keys and values in int8, laid out so that each thread reads its part of operand B as 16 adjacent bytes.

#include "cuda/ampere/flash_attention.cuh"

namespace upslope::cuda::ampere {

/// 64 keys, less their centre, and their values. The last key pads the last tile.
template <int Dim>
struct ByteTile {
  /// For each 8 keys and 64 channels, thread t has key t / 4, and the 16 channels from 16 (t % 4).
  uint4 keys[tile_keys / 8][Dim / 64][warp_threads];
  /// For each 8 channels, thread t has channel t / 4, and the 16 keys whose scores it holds.
  uint4 values[Dim / 8][warp_threads];
  float value_scales[Dim];
};

/// [batch, heads, tiles] of ByteTiles, and the scale of each one's keys. With the scales inside, two blocks would not
/// fit the shared memory of an SM.
template <int Dim>
struct ByteTiles {
  ByteTile<Dim>* tiles;
  float* key_scales;
  int mean_tiles;  // These come before a head's tiles of keys.
  int head_tiles;

  __device__ unsigned place_of(int tile) const { return (Problem::head() * head_tiles) + mean_tiles + tile; }
};

/// The grid is [tiles, heads, batch]. Each thread takes eight channels of eight keys, and the same of values. Unless it
/// is null, `value_scale` is raised to the values' fp8 scale.
template <class T, int Dim>
__global__ void __launch_bounds__(Dim)
    pack_kernel(StridedRows<const T> k, StridedRows<const T> v, int keys, const float* centres, ByteTiles<Dim> to,
                bool has_means, float* value_scale) {
  const unsigned place = to.place_of(static_cast<int>(has_means ? ~blockIdx.x : blockIdx.x));
  ByteTile<Dim>& tile = to.tiles[place];
  const auto vec8_of = [&](const StridedRows<const T>& x, int key, int vec8) {
    const int existing = min((static_cast<int>(blockIdx.x) * tile_keys) + key, keys - 1);
    return load_vec8(x.at(blockIdx.z, existing, blockIdx.y) + (vec8 * vec8_size));
  };
  // Eight threads fill the 64 bytes that four threads will read.
  const auto part = static_cast<int>(threadIdx.x % 8);
  const auto group = static_cast<int>(threadIdx.x / 8);
  const auto part_of = [&](uint4* warp, int quad) -> uint2& {
    return reinterpret_cast<uint2*>(warp + (4 * quad))[part];
  };

  const int key_vec8 = (group / 8 * 8) + part;
  const Vec8 centre = load_vec8(centres + (int64_t{Problem::head()} * Dim) + (key_vec8 * vec8_size));
  Vec8 held[vec8_size];
  float peak = 0;
#pragma unroll
  for (int i = 0; i < vec8_size; ++i) {
    held[i] = vec8_of(k, (8 * i) + (group % 8), key_vec8);
    for (int d = 0; d < vec8_size; ++d) peak = abs_max(peak, held[i].at[d] -= centre.at[d]);
  }
  const Quantizer<DType::i8> key_quantizer(peak, Dim);
#pragma unroll
  for (int i = 0; i < vec8_size; ++i) part_of(tile.keys[i][group / 8], group % 8) = key_quantizer.words(held[i]);
  if (threadIdx.x == 0) to.key_scales[place] = key_quantizer.scale();

  float peaks[vec8_size] = {};
#pragma unroll
  for (int i = 0; i < vec8_size; ++i) {
    const Vec8 value = vec8_of(v, (part % 2 * 32) + (i / 2 * 8) + (part / 2 * 2) + (i % 2), group);
    for (int d = 0; d < vec8_size; ++d) peaks[d] = abs_max(peaks[d], held[d].at[i] = value.at[d]);
  }
  peak = 0;
#pragma unroll
  for (int d = 0; d < vec8_size; ++d) {
    const Quantizer<DType::i8> quantizer(peaks[d], 8);
    part_of(tile.values[group], d) = quantizer.words(held[d]);
    if (part == d) tile.value_scales[threadIdx.x] = quantizer.scale();
    peak = abs_max(peak, peaks[d]);
  }
  if (value_scale == nullptr) return;
  const Quantizer<DType::fp8> result_quantizer(peak, Dim);
  if (threadIdx.x == 0) raise_scale(value_scale, result_quantizer.scale());
}

}  // namespace upslope::cuda::ampere
