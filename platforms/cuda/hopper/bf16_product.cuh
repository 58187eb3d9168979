#pragma once

// The mainloop of a bf16 GEMM x weight^T, in which either operand may be transposed.
//
// A block computes 128 rows by 256 columns, and the two blocks of a cluster share the weight's tiles by multicast. The
// epilogue's inputs follow the operands through the pipeline, and its TMA stores overlap the next mainloop.

#include "cuda/hopper/launch.h"
#include "cuda/hopper/tile_order.cuh"

namespace upslope::cuda::hopper::bf16_product {

constexpr int cluster_blocks = 2;
constexpr int side = 64;  // A TMA box's side, which is also a warpgroup's rows and a tile's K.
constexpr int block_rows = 2 * side;
constexpr int tile_slices = 4;  // Each slice has `side` columns.
constexpr int warp_rows = 16;
constexpr uint32_t row_bytes = side * sizeof(__nv_bfloat16);
constexpr uint32_t box_bytes = side * row_bytes;
constexpr uint32_t warp_box_bytes = warp_rows * row_bytes;

using Tiles = TmaPipeline<4, (2 + tile_slices) * box_bytes, cluster_blocks>;

/// A thread's part of a warp's 16 x 64 values. Pair i holds what would be values 2i and 2i + 1 of sums.
using Slice = uint32_t[16];

struct Problem {
  CUtensorMap x;
  CUtensorMap weights[2];  // Each half of a tile has its own map.
  CUtensorMap others[2];   // The epilogue's inputs.
  CUtensorMap results[3];
  const __nv_bfloat16* bias;  // may be null
  float* row_sums;            // Partial sums of x, as [tiles across * warpgroup_warps, bands * 256].
  int other_count;
  int columns;
  int steps;         // The number of K steps.
  int tile_columns;  // 256, or 128 if the halves come from two weights.
  TileOrder order;
};

struct Job {
  int row;
  int across;
  int column;

  __device__ Job(const Problem& problem, int index) {
    const TilePlace place = problem.order.place_in_bands(index);
    row = place.down * block_rows;
    across = place.across;
    column = across * problem.tile_columns;
  }
};

template <bool IsTransposed>
__device__ int4 corner_of(int row, int depth) {
  return IsTransposed ? int4{row, depth, 0, 0} : int4{depth, row, 0, 0};
}

template <bool TransposedX, bool TransposedWeight>
__device__ void load(const Problem& problem, const Job& job, Tiles& tiles) {
  // This block loads this half of the weight's tile.
  const int half = static_cast<int>(blockIdx.x % cluster_blocks);
  const int column = job.column + (half * 2 * side % problem.tile_columns);
#pragma unroll 1
  for (int step = 0; step < problem.steps; ++step) {
    const int depth = step * side;
    tiles.load((2 + tile_slices) * box_bytes, [&](uint32_t tile, Barrier arrived) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        tma_load_multicast(tile + ((2 + (2 * half) + i) * box_bytes), problem.weights[half],
                           corner_of<TransposedWeight>(column + (i * side), depth), arrived, (1 << cluster_blocks) - 1);
        tma_load(tile + (i * box_bytes), problem.x, corner_of<TransposedX>(job.row + (i * side), depth), arrived);
      }
    });
  }
#pragma unroll 1
  for (int slice = 0; problem.other_count > 0 && slice < tile_slices; ++slice) {
    tiles.load(2 * problem.other_count * box_bytes, [&](uint32_t tile, Barrier arrived) {
      for (int box = 0; box < 2 * problem.other_count; ++box) {
        tma_load(tile + (box * box_bytes), problem.others[box / 2],
                 {job.column + (slice * side), job.row + (box % 2 * side), 0, 0}, arrived);
      }
    });
  }
}

/// Calls meanwhile(step, box) with this warpgroup's box of x, while each step's products run.
template <bool TransposedX, bool TransposedWeight, class Meanwhile>
__device__ void multiply(float (&sums)[128], const Problem& problem, int warpgroup, Tiles& tiles, Meanwhile meanwhile) {
  const auto at = [](uint32_t box, bool is_transposed, uint32_t quarter) {
    return advanced(matrix_descriptor<row_bytes>(box, 8 * row_bytes, is_transposed ? box_bytes : 0),
                    quarter * (is_transposed ? box_bytes : row_bytes) / 4);
  };
  Tiles coming = tiles;
#pragma unroll 1
  for (int step = 0; step < problem.steps; ++step) {
    const uint32_t tile = coming.consumer_wait();
    coming = coming.next();
    const uint32_t x = tile + (warpgroup * box_bytes);
    wgmma_fence();
#pragma unroll
    for (uint32_t quarter = 0; quarter < 4; ++quarter) {
      wgmma<TransposedX, TransposedWeight>(sums, at(x, TransposedX, quarter),
                                           at(tile + (2 * box_bytes), TransposedWeight, quarter),
                                           step > 0 || quarter > 0);
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (step > 0) tiles.consumer_release();
    meanwhile(step, x);
  }
  wgmma_wait<0>();
  fence_operand(sums);
  tiles.consumer_release();
}

template <bool TransposedX, bool TransposedWeight>
__device__ void multiply(float (&sums)[128], const Problem& problem, int warpgroup, Tiles& tiles) {
  multiply<TransposedX, TransposedWeight>(sums, problem, warpgroup, tiles, [](int /*step*/, uint32_t /*box*/) {});
}

/// Where this lane's row of the `part`th 16 x 16 values lies in a warp's box.
__device__ inline uint32_t lane_place(int part) {
  const uint32_t lane = threadIdx.x % warp_threads;
  return (lane % warp_rows * row_bytes) + ((((2 * part) + (lane / warp_rows)) ^ (lane % 8)) * 16);
}

/// This thread's part of one of the epilogue's inputs, from a tile of them.
__device__ inline void read_slice(uint32_t tile, int other, Slice& slice) {
  const uint32_t own = tile + (2 * other * box_bytes) + (threadIdx.x / warp_threads * warp_box_bytes);
#pragma unroll
  for (int part = 0; part < 4; ++part) ldmatrix(own + lane_place(part), &slice[4 * part]);
}

/// Stores a warp's outputs by TMA, double-buffered: one box is filled while the other is stored.
class TileWriter {
 public:
  static constexpr uint32_t bytes = 2 * warpgroup_warps * 2 * warp_box_bytes;

  __device__ TileWriter() : first_(shared_start() + Tiles::bytes + (threadIdx.x / warp_threads * 2 * warp_box_bytes)) {}

  __device__ void write(const CUtensorMap& map, const Job& job, int slice, const Slice& values) {
    const uint32_t box = first_ + turn_;
    turn_ ^= warp_box_bytes;
    tma_store_wait<1>();
    __syncwarp();
#pragma unroll
    for (int part = 0; part < 4; ++part) stmatrix(box + lane_place(part), &values[4 * part]);
    fence_async_proxy();
    __syncwarp();
    const int row = job.row + static_cast<int>(threadIdx.x / warp_threads * warp_rows);
    if (threadIdx.x % warp_threads == 0) tma_store(box, map, {job.column + (slice * side), row, 0, 0});
  }

 private:
  uint32_t first_;
  uint32_t turn_ = 0;
};

/// Runs a persistent kernel, calling compute(job, warpgroup, tiles, writer) for each of this cluster's jobs.
template <bool TransposedX, bool TransposedWeight, class Compute>
__device__ void for_each_product(const Problem& problem, Compute compute) {
  Tiles tiles(0);
  const int jobs = problem.order.jobs();
  const auto load_job = [&](int index) { load<TransposedX, TransposedWeight>(problem, Job(problem, index), tiles); };
  warp_specialize([&] { for_each_job<cluster_blocks>(jobs, load_job); },
                  [&](int warpgroup) {
                    TileWriter writer;
                    for_each_job<cluster_blocks>(
                        jobs, [&](int index) { compute(Job(problem, index), warpgroup, tiles, writer); });
                    tma_store_wait();
                  });
}

}  // namespace upslope::cuda::hopper::bf16_product
