#pragma once

// The mainloop of a GEMM x weight^T, in bf16 or 8 bits.
//
// A block computes 128 tokens by 256 outputs, and the two blocks of a cluster share the weight's tiles by multicast.
// TMA permutes the weight's rows so that each thread accumulates runs of eight outputs, which it stores directly.

#include "cuda/elements.cuh"
#include "cuda/hopper/byte_products.cuh"
#include "cuda/hopper/launch.h"
#include "cuda/hopper/tile_order.cuh"

namespace upslope::cuda::hopper::linear_mainloop {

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
  /// x is [batch, tokens, depth], and the weight has whole quads of rows. If it `is_gated`, each half of a tile
  /// comes from its own half of the weight. TileOrder explains `allows_tail`.
  static Factors of(const Tensor& x, const Tensor& weight, bool allows_tail = false, bool is_gated = false) {
    const auto element_bytes = static_cast<int>(size_of(x.dtype()));
    const int64_t box = tile_depth / element_bytes;
    // Of 32 columns of sums, thread t of four holds 8 j + 2 t + e. Those get the weight's rows 8 t + 2 j + e.
    const Tensor shuffled = weight.unflatten(0, {-1, 4, 4, 2}).transpose(1, 2);
    return {.x = make_tensor_map(x.unsqueeze(0), {1, 1, block_tokens, box}),
            .weight = make_tensor_map(shuffled, {tile_quads / 2, 4, 4, 2, box}),
            .depth = static_cast<int>(x.size(2) * element_bytes),
            .box = static_cast<int>(box),
            .sample_tiles = static_cast<int>(round_up(divide_up(x.size(1), block_tokens), cluster_blocks)),
            .order = order_of(x, weight, allows_tail),
            .job_outputs = is_gated ? tile_outputs / 2 : tile_outputs,
            .second_half = is_gated ? static_cast<int>(weight.size(0) / 2) : tile_outputs / 2};
  }

  static TileOrder order_of(const Tensor& x, const Tensor& weight, bool allows_tail) {
    const int64_t tiles = divide_up(x.size(1), block_tokens);
    return TileOrder::of(x.size(0) == 1 ? tiles : round_up(tiles, cluster_blocks) * x.size(0),
                         divide_up(weight.size(0), tile_outputs), allows_tail);
  }

  CUtensorMap x;
  CUtensorMap weight;
  int depth;         // in bytes
  int box;           // The number of elements in a tile's depth.
  int sample_tiles;  // The number of tiles along a sample's tokens.
  TileOrder order;
  int job_outputs;
  int second_half;  // The weight's rows for the two halves of a tile are this far apart.
};

struct Job {
  int sample;
  int token;
  int output;
  bool is_alone;

  __device__ Job(const Factors& factors, int index) {
    const TilePlace place = factors.order.place_of(index);
    sample = place.down / factors.sample_tiles;
    token = place.down % factors.sample_tiles * block_tokens;
    output = place.across * factors.job_outputs;
    is_alone = place.is_alone;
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
  for (int done = 0, first = 0; done < factors.depth; done += tile_depth, first += factors.box) {
    tiles.load(x_bytes + weight_bytes, [&](uint32_t tile, Barrier arrived) {
      tma_load(tile, factors.x, {first, job.token, job.sample, 0}, arrived);
      load_halves(job.is_alone, [&](int half, uint16_t blocks) {
        tma_load_multicast_5d(tile + x_bytes + (half * weight_bytes / 2), factors.weight, first,
                              (job.output + (half * factors.second_half)) / quad_outputs, arrived, blocks);
      });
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

}  // namespace upslope::cuda::hopper::linear_mainloop
