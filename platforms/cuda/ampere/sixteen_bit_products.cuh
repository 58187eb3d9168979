#pragma once

// Sparse attention's products in bf16 or fp16, with sums in fp32.

#include "cuda/ampere/flash_attention.cuh"

namespace upslope::cuda::ampere {

template <class T>
struct KeysAndValues {
  StridedRows<const T> keys;
  StridedRows<const T> values;
  int count;

  KeysAndValues(const Tensor& k, const Tensor& v) : keys(k), values(v), count(static_cast<int>(k.size(1))) {}
};

/// A product may take the channels in any order, so each thread takes eight adjacent ones for two steps.
template <class T, int Dim>
class SixteenBitProducts {
  static constexpr int row_vec8s = Dim / vec8_size;

 public:
  static constexpr int dim = Dim;
  static constexpr int warps = 8;
  static constexpr int bands = 1;
  static constexpr int stages = 2;
  static constexpr int resident_blocks = 1;

  struct Source {
    KeysAndValues<T> tokens;
    KeysAndValues<T> means;
  };
  /// The padding avoids bank conflicts.
  struct Tile {
    uint4 keys[tile_keys][row_vec8s + 4];
    uint4 values[tile_keys][row_vec8s + 1];
  };
  struct SharedQueries {};  // They fit in registers.

  __device__ SixteenBitProducts(const Problem& problem, int first, SharedQueries& /*shared*/) {
#pragma unroll
    for (int step = 0; step < steps; step += 2) {
      const uint4 upper = problem.fetch_query(first + row_in_warp(0), (2 * step) + (lane() % 4));
      const uint4 lower = problem.fetch_query(first + row_in_warp(1), (2 * step) + (lane() % 4));
      queries_[step] = {upper.x, lower.x, upper.y, lower.y};
      queries_[step + 1] = {upper.z, lower.z, upper.w, lower.w};
    }
  }

  /// The last key pads the last tile.
  __device__ static void copy(const Source& source, int index, Tile& tile) {
    constexpr int rows_at_once = warps * warp_threads / row_vec8s;
    const KeysAndValues<T>& from = index < 0 ? source.means : source.tokens;
    const auto vec8 = static_cast<int>(threadIdx.x % row_vec8s);
#pragma unroll
    for (int first = 0; first < tile_keys; first += rows_at_once) {
      const int row = first + static_cast<int>(threadIdx.x / row_vec8s);
      const int key = min(((index < 0 ? ~index : index) * tile_keys) + row, from.count - 1);
      copy_async(&tile.keys[row][vec8], from.keys.at(blockIdx.z, key, blockIdx.y) + (vec8 * vec8_size));
      copy_async(&tile.values[row][vec8], from.values.at(blockIdx.z, key, blockIdx.y) + (vec8 * vec8_size));
    }
  }

  __device__ static float key_scale(const Source& /*source*/, int /*index*/) { return 1; }

  __device__ void score(const Tile& tile, float (&scores)[bands][tile_scores]) const {
#pragma unroll
    for (float& score : scores[0]) score = 0;
#pragma unroll
    for (int step = 0; step < steps; step += 2) {
#pragma unroll
      for (int i = 0; i < tile_scores; i += 4) {
        const uint4 keys = tile.keys[(2 * i) + (lane() / 4)][(2 * step) + (lane() % 4)];
        mma<T>(&scores[0][i], queries_[step], keys.x, keys.y);
        mma<T>(&scores[0][i], queries_[step + 1], keys.z, keys.w);
      }
    }
  }

  __device__ static void add_values(const Tile& tile, const float (&scores)[bands][tile_scores], float scale,
                                    float bias, Softmax<Dim, bands>& softmax) {
    softmax.raise_to({{fmaf(top_of(scores[0], 0), scale, bias), fmaf(top_of(scores[0], 1), scale, bias)}});
    const float shifts[2] = {bias - softmax.references[0][0], bias - softmax.references[0][1]};
#pragma unroll
    for (int key = 0; key < tile_keys; key += 16) {
      Vec8 weights;
#pragma unroll
      for (int i = 0; i < vec8_size; ++i) {
        weights.at[i] = fast_exp2(fmaf(scores[0][(key / 2) + i], scale, shifts[row_of(i)]));
        softmax.totals[0][row_of(i)] += weights.at[i];
      }
      const auto pairs = device_bit_cast<uint4>(narrowed<T>(weights));
#pragma unroll
      for (int vec8 = 0; vec8 < row_vec8s; vec8 += 2) {
        const uint4 values = load_transposed(&tile.values[key + (lane() % 16)][vec8 + (lane() / 16)]);
        mma<T>(&softmax.results[0][4 * vec8], pairs, values.x, values.y);
        mma<T>(&softmax.results[0][4 * (vec8 + 1)], pairs, values.z, values.w);
      }
    }
  }

 private:
  static constexpr int steps = Dim / 16;
  uint4 queries_[steps];
};

}  // namespace upslope::cuda::ampere
