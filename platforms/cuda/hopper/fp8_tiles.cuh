#pragma once

// The tiles of training's fp8 GEMM x weight^T, whose two sets of sums leave no registers for a deferred epilogue.
//
// A block computes 128 tokens by 256 outputs, and the two blocks of a cluster share the weight's tiles by multicast.
// TMA permutes the weight's rows so that each thread accumulates runs of eight outputs, which it stores directly.

#include "cuda/elements.cuh"
#include "cuda/hopper/byte_products.cuh"
#include "cuda/hopper/launch.h"
#include "cuda/hopper/tile_order.cuh"

namespace upslope::cuda::hopper::fp8_tiles {

constexpr int cluster_blocks = 2;
constexpr int warpgroup_tokens = 64;
constexpr int block_tokens = 2 * warpgroup_tokens;
constexpr int tile_outputs = 256;
constexpr int quad_outputs = 4 * vec8_size;  // The permutation stays within this many rows.
constexpr int tile_quads = tile_outputs / quad_outputs;
constexpr int tile_depth = 128;  // in bytes
constexpr uint32_t x_bytes = block_tokens * tile_depth;
constexpr uint32_t weight_bytes = tile_outputs * tile_depth;

using Tiles = TmaPipeline<4, x_bytes + weight_bytes, cluster_blocks>;

struct Factors {
  /// Both are matrices, and the weight has whole quads of rows.
  static Factors of(const Tensor& x, const Tensor& weight) {
    // Of 32 columns of sums, thread t of four holds 8 j + 2 t + e. Those get the weight's rows 8 t + 2 j + e.
    const Tensor shuffled = weight.unflatten(0, {-1, 4, 4, 2}).transpose(1, 2);
    return {.x = make_tensor_map(x.unsqueeze(0).unsqueeze(0), {1, 1, block_tokens, tile_depth}),
            .weight = make_tensor_map(shuffled, {tile_quads / 2, 4, 4, 2, tile_depth}),
            .depth = static_cast<int>(round_up(x.size(1), 2 * tile_depth)),
            .order = TileOrder::of(divide_up(x.size(0), block_tokens), divide_up(weight.size(0), tile_outputs),
                                   /*allows_tail=*/false)};
  }

  CUtensorMap x;
  CUtensorMap weight;
  int depth;  // This covers whole pairs of tiles, which TMA fills up with zeros.
  TileOrder order;
};

struct Job {
  int token;
  int output;

  __device__ Job(const Factors& factors, int index) {
    const TilePlace place = factors.order.place_in_bands(index);
    token = place.down * block_tokens;
    output = place.across * tile_outputs;
  }

  /// This thread has the sums of this token and of the eighth after it, for a vector in each quad.
  __device__ int first_token() const {
    return token + static_cast<int>((threadIdx.x / warp_threads * 16) + (threadIdx.x % warp_threads / 4));
  }
  __device__ static int first_column() { return static_cast<int>(threadIdx.x % 4) * vec8_size; }
};

/// Where a thread keeps value i of a quad's vector, in the first or the second of its rows.
constexpr int place_of(int quad, int row, int i) { return (16 * quad) + (i / 2 * 4) + (2 * row) + (i % 2); }

inline Grid grid_for(int jobs) { return {threads_for(2), cluster_blocks, Tiles::shared_bytes_for(1), jobs}; }

/// The producer's part of a job.
__device__ inline void load_factors(const Factors& factors, const Job& job, Tiles& tiles) {
  const auto half = static_cast<int>(blockIdx.x % cluster_blocks);
  for (int done = 0; done < factors.depth; done += tile_depth) {
    tiles.load(x_bytes + weight_bytes, [&](uint32_t tile, Barrier arrived) {
      tma_load(tile, factors.x, {done, job.token, 0, 0}, arrived);
      tma_load_multicast_5d(tile + x_bytes + (half * weight_bytes / 2), factors.weight, done,
                            (job.output / quad_outputs) + (half * tile_quads / 2), arrived, (1 << cluster_blocks) - 1);
    });
  }
}

/// Runs a persistent kernel, calling compute(job, warpgroup, tiles) for each of this cluster's jobs.
template <class Compute>
__device__ void for_each_product(const Factors& factors, Compute compute) {
  Tiles tiles(0);
  const auto for_each_own_job = [&](auto body) {
    for_each_job<cluster_blocks>(factors.order.jobs(), [&](int index) { body(Job(factors, index)); });
  };
  warp_specialize([&] { for_each_own_job([&](const Job& job) { load_factors(factors, job, tiles); }); },
                  [&](int warpgroup) { for_each_own_job([&](const Job& job) { compute(job, warpgroup, tiles); }); });
}

}  // namespace upslope::cuda::hopper::fp8_tiles
