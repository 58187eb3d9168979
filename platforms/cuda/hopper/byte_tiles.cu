#include "cuda/hopper/byte_tiles.cuh"
#include "cuda/quantized.cuh"
#include "cuda/runtime.h"
#include "cuda/strided_rows.cuh"

namespace upslope::cuda::hopper {
namespace {

constexpr int dim = ByteTile::dim;
using Heads = StridedRows<const __nv_bfloat16>;

/// Where eight bytes go in a row, whose 16-byte pieces are swizzled by the row's number.
__device__ uint2& vec8_in(uint8_t (*rows)[128], int row, int vec8) {
  return reinterpret_cast<uint2*>(rows[row])[vec8 ^ (row % 8 * 2)];
}

/// The grid is [tiles, heads, batch]. Each thread takes eight channels of eight keys, and the same of values.
__global__ void __launch_bounds__(block_threads)
    pack_kernel(Heads k, Heads v, const float* means, int keys, ByteTile* tiles, float* value_scale) {
  const int64_t head = (int64_t{blockIdx.z} * gridDim.y) + blockIdx.y;
  ByteTile& tile = tiles[(head * gridDim.x) + blockIdx.x];
  const int first = static_cast<int>(blockIdx.x) * tile_keys;
  const int low = static_cast<int>(threadIdx.x % 16);
  const int high = static_cast<int>(threadIdx.x / 16);
  const auto vec8_of = [&](const Heads& x, int key, int vec8) {
    return load_vec8(x.at(blockIdx.z, min(first + key, keys - 1), blockIdx.y) + (vec8 * vec8_size));
  };

  const Vec8 mean = load_vec8(means + (head * dim) + (low * vec8_size));
  Vec8 held[vec8_size];
  float peak = 0;
#pragma unroll
  for (int i = 0; i < vec8_size; ++i) {
    held[i] = vec8_of(k, (16 * i) + high, low);
    for (int d = 0; d < vec8_size; ++d) peak = abs_max(peak, held[i].at[d] -= mean.at[d]);
  }
  const Quantizer<DType::i8> key_quantizer(peak, block_threads);
#pragma unroll
  for (int i = 0; i < vec8_size; ++i) vec8_in(tile.keys, (16 * i) + high, low) = key_quantizer.words(held[i]);

  // Of 16 keys, a product takes places 4 t to 4 t + 3 from thread t, which has the scores of 2 t, 2 t + 1 and 8 more.
  uint64_t ones = 0;
  peak = 0;
#pragma unroll
  for (int i = 0; i < vec8_size; ++i) {
    constexpr uint64_t one = 0x38;
    const int key = (low / 2 * 16) + (low % 2 * 4) + (i / 4 * 2) + (i % 2) + (i / 2 % 2 * 8);
    const Vec8 value = vec8_of(v, key, high);
    const bool exists = first + key < keys;
    ones |= exists ? one << (8 * i) : 0;
    for (int d = 0; d < vec8_size; ++d) peak = abs_max(peak, held[d].at[i] = exists ? value.at[d] : 0);
  }
  const Quantizer<DType::fp8> value_quantizer(peak, block_threads);
#pragma unroll
  for (int d = 0; d < vec8_size; ++d)
    vec8_in(tile.values, (high * vec8_size) + d, low) = value_quantizer.words(held[d]);
  if (high < 8)
    vec8_in(tile.values, dim + high, low) = {static_cast<uint32_t>(ones), static_cast<uint32_t>(ones >> 32)};
  if (threadIdx.x != 0) return;
  tile.scales = {key_quantizer.scale(), value_quantizer.scale()};
  if (value_scale != nullptr) raise_scale(value_scale, value_quantizer.scale());
}

}  // namespace

Tensor to_byte_tiles(const Tensor& k, const Tensor& v, const Tensor& centre, float* value_scale) {
  const dim3 grid(divide_up(k.size(1), tile_keys), k.size(2), k.size(0));
  Tensor tiles = workspace(sizeof(ByteTile) * grid.x * grid.y * grid.z, k.device());
  pack_kernel<<<grid, block_threads, 0, stream_of(k)>>>(
      Heads(k), Heads(v), centre.data<float>(), static_cast<int>(k.size(1)), tiles.data<ByteTile>(), value_scale);
  return tiles;
}

}  // namespace upslope::cuda::hopper
