#pragma once

// The tiles and the mainloop of a GEMM x weight^T.
//
// A block computes 128 tokens by 256 outputs. Both operands come in boxes of 64 rows.

#include "cuda/elements.cuh"
#include "cuda/hopper/byte_products.cuh"
#include "cuda/hopper/gemm_clusters.cuh"
#include "cuda/hopper/tile_order.cuh"

namespace upslope::cuda::hopper::gemm {

constexpr int box_rows = 64;  // These are also a warpgroup's tokens.
constexpr int block_tokens = 2 * box_rows;
constexpr int tile_width = 256;
constexpr int half_width = tile_width / 2;
constexpr uint32_t row_bytes = 128;  // This is the depth of one step.
constexpr uint32_t box_bytes = box_rows * row_bytes;
constexpr uint32_t x_bytes = block_tokens * row_bytes;

constexpr int stages = 4;
using Tiles = TmaPipeline<stages, x_bytes + (tile_width * row_bytes), pair_blocks>;

/// A thread's part of a warpgroup's 64 x 256 sums, in fp32 or int32.
using Sums = uint32_t[tile_width / 2];

/// The operands' type, and which of them are stored transposed.
template <DType Type, bool TransposedX = false, bool TransposedWeight = false>
struct Form {
  static constexpr DType type = Type;
  static constexpr bool is_x_transposed = TransposedX;
  static constexpr bool is_weight_transposed = TransposedWeight;
};

struct Factors {
  CUtensorMap x;
  CUtensorMap weights[2];  // These are of the two halves of a tile, and differ only for a GLU.
  int steps;
  int sample_tiles;  // The number of tiles along a sample's tokens.
  bool is_gated;
  TileOrder order;
};

/// Where a block's tile lies.
struct Job {
  int sample;
  int token;
  int across;
  int output;
  bool is_alone;

  __device__ static Job of(const Factors& factors, int index) {
    const TilePlace place = factors.order.place_of(index);
    return {place.down / factors.sample_tiles, place.down % factors.sample_tiles * block_tokens, place.across,
            place.across * (factors.is_gated ? half_width : tile_width), place.is_alone};
  }
};

template <bool IsTransposed>
__device__ void load_box(uint32_t to, const CUtensorMap& map, int3 row_depth_sample, Barrier arrived, uint16_t blocks) {
  const auto [row, depth, sample] = row_depth_sample;
  const int4 corner = IsTransposed ? int4{row, depth, sample, 0} : int4{depth, row, sample, 0};
  if (__popc(blocks) == 1) {
    tma_load(to, map, corner, arrived);
  } else {
    tma_load_multicast(to, map, corner, arrived, blocks);
  }
}

/// The producer's part of a job.
template <class F>
__device__ void load_factors(const Factors& factors, const Job& job, const Sharing& sharing, int first_step, int steps,
                             Tiles& tiles) {
  constexpr int step_depth = F::type == DType::bf16 ? row_bytes / 2 : row_bytes;
  const Boxes x = sharing.of_x();
  const Boxes weight = sharing.of_weight(job.is_alone);
#pragma unroll 1
  for (int depth = first_step * step_depth; depth < (first_step + steps) * step_depth; depth += step_depth) {
    tiles.load(x_bytes + (tile_width * row_bytes), [&](uint32_t tile, Barrier arrived) {
#pragma unroll 1
      for (int box = weight.first; box < weight.first + weight.count; ++box) {
        const int row = job.output + ((factors.is_gated ? box & 1 : box) * box_rows);
        load_box<F::is_weight_transposed>(tile + x_bytes + (box * box_bytes), factors.weights[box >> 1],
                                          {row, depth, 0}, arrived, weight.blocks);
      }
#pragma unroll 1
      for (int box = x.first; box < x.first + x.count; ++box) {
        load_box<F::is_x_transposed>(tile + (box * box_bytes), factors.x,
                                     {job.token + (box * box_rows), depth, job.sample}, arrived, x.blocks);
      }
    });
  }
}

/// Returns the descriptor of a quarter of a step's depth.
template <bool IsTransposed>
__device__ uint64_t operand_at(uint32_t box, uint32_t quarter) {
  return advanced(matrix_descriptor<row_bytes>(box, 8 * row_bytes, IsTransposed ? box_bytes : 0),
                  quarter * (IsTransposed ? box_bytes : row_bytes) / 4);
}

/// Runs all steps. It calls before(step) ahead of each, and meanwhile(step, box) while it runs, with this warpgroup's
/// box of x.
///
/// The second warpgroup lets the first finish a few steps early, so that each rounds its sums while the other
/// multiplies.
template <class F, class Before, class Meanwhile>
__device__ void multiply(Sums& sums, int steps, int warpgroup, const Sharing& sharing, Tiles& tiles, Before before,
                         Meanwhile meanwhile) {
  constexpr int lead = 2;
  static_assert(lead < stages);
  // In a shorter job, the first could arrive again before the second has waited.
  const bool is_staggered = steps > 2 * stages;
  const NamedBarrier first_is_done{1, 2 * warpgroup_threads};
  const int waiting_step = is_staggered && warpgroup == 1 ? steps - lead : -1;
  const int signalled = sharing.block_to_signal();
  Tiles coming = tiles;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    if (step == waiting_step) first_is_done.wait();
    const uint32_t tile = coming.consumer_wait();
    coming = coming.next();
    const uint32_t x = tile + (warpgroup * box_bytes);
    before(step);
    wgmma_fence();
#pragma unroll
    for (uint32_t quarter = 0; quarter < 4; ++quarter) {
      wgmma_n256<F::type, F::is_x_transposed, F::is_weight_transposed>(
          sums, operand_at<F::is_x_transposed>(x, quarter),
          operand_at<F::is_weight_transposed>(tile + x_bytes, quarter), step > 0 || quarter > 0);
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (step > 0) tiles.consumer_release(signalled);
    meanwhile(step, x);
  }
  if (is_staggered && warpgroup == 0) first_is_done.arrive();
  wgmma_wait<0>();
  fence_operand(sums);
  tiles.consumer_release(signalled);
}

}  // namespace upslope::cuda::hopper::gemm
