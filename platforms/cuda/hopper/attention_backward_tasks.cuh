#pragma once

// How attention's backward pass is divided among blocks, and what a block holds in shared memory.

#include "cuda/hopper/pipeline.cuh"

namespace upslope::cuda::hopper::backward {

constexpr int tile_keys = 128;
constexpr int box_dim = 64;
constexpr uint32_t row_bytes = box_dim * sizeof(__nv_bfloat16);
constexpr uint32_t key_box_bytes = tile_keys * row_bytes;
constexpr int tile_elements = 8192;  // This is the size of a tile of queries, which the registers limit.
constexpr uint32_t query_bytes = tile_elements * sizeof(__nv_bfloat16);
constexpr int dq_vectors = 8;  // A thread's sums of half a tile of dQ are this many float4.
constexpr int consumer_threads = 2 * warpgroup_threads;

constexpr int tile_queries(int64_t dim) { return static_cast<int>(tile_elements / dim); }

/// A stage holds the queries, their results' gradients, their base-2 log-sum-exps, and each one's D = dO . O.
/// At a task's end, dK leaves through its last stage, and dV through an empty one that follows.
using QueryTiles = TmaPipeline<3, (2 * query_bytes) + swizzle_period, 1>;

/// A double buffer for dS^T, which two warpgroups write and the third reads. It has a row for each key.
template <int Dim>
class ScoreTiles {
 public:
  static constexpr uint32_t tile_bytes = tile_queries(Dim) / box_dim * key_box_bytes;
  static constexpr uint32_t bytes = (2 * tile_bytes) + swizzle_period;

  __device__ explicit ScoreTiles(uint32_t offset) : address_(__shfl_sync(full_warp_mask, shared_start(), 0) + offset) {
    for (int i = 0; threadIdx.x == 0 && i < 2; ++i) {
      full(i).initialise(2 * warpgroup_warps);
      empty(i).initialise(warpgroup_warps);
    }
  }

  __device__ uint32_t wait_until_empty() const { return wait(empty(turn_ % 2), 1); }
  __device__ uint32_t wait_until_full() const { return wait(full(turn_ % 2), 0); }
  __device__ void mark_full() { mark(full(turn_ % 2)); }
  __device__ void mark_empty() { mark(empty(turn_ % 2)); }

 private:
  __device__ Barrier full(uint32_t tile) const { return {address_ + (2 * tile_bytes) + (16 * tile)}; }
  __device__ Barrier empty(uint32_t tile) const { return {full(tile).address + 8}; }

  __device__ uint32_t wait(Barrier barrier, uint32_t flip) const {
    barrier.wait((turn_ / 2 % 2) ^ flip);
    return address_ + (turn_ % 2 * tile_bytes);
  }

  __device__ void mark(Barrier barrier) {
    __syncwarp();
    if (threadIdx.x % warp_threads == 0) barrier.arrive_in(0);
    ++turn_;
  }

  uint32_t address_;
  uint32_t turn_ = 0;
};

template <int Dim>
struct SharedTiles {
  static constexpr uint32_t key_bytes = Dim / box_dim * key_box_bytes;
  using Keys = TmaPipeline<1, key_bytes, 1, 3>;
  using Values = TmaPipeline<1, key_bytes, 1>;
  static constexpr uint32_t dq_offset = QueryTiles::bytes + (2 * Keys::bytes) + ScoreTiles<Dim>::bytes;
  static constexpr uint32_t bytes = dq_offset + (dq_vectors * warpgroup_threads * sizeof(float4)) + swizzle_period;

  QueryTiles queries{0};
  Keys keys{0, QueryTiles::bytes};
  Values values{1, QueryTiles::bytes};
  ScoreTiles<Dim> scores{QueryTiles::bytes + (2 * Keys::bytes)};
  uint32_t dq = __shfl_sync(full_warp_mask, shared_start(), 0) + dq_offset;  // This holds half a tile.
};

/// Both warpgroups have finished with a task's last queries.
__device__ inline NamedBarrier queries_read() { return {1, consumer_threads}; }
/// They have left dK and dV for the warp that stores them.
__device__ inline NamedBarrier gradients_staged() { return {2, consumer_threads + warp_threads}; }

struct Problem {
  CUtensorMap q;
  CUtensorMap dy;
  CUtensorMap k;
  CUtensorMap v;
  CUtensorMap dk;
  CUtensorMap dv;
  const float* row_terms;  // [batch * heads * query_tiles, 2, tile_queries]
  float4* dq_sums;         // [batch * heads * query_tiles, 2, warpgroup_warps, dq_vectors, warp_threads]
  int keys;
  int key_tiles;
  int query_tiles;
  int groups;
  int group_heads;
  int reach;       // Query i sees the keys up to i + reach.
  int group_jobs;  // If this is less than key_tiles, a job is an early tile of keys and a late one.
  int jobs;
  float scale;
};

/// One tile of keys. Its rounds are the tiles of queries that see it, for each head of its group.
template <int Dim>
struct Task {
  int job;
  int sample;
  int group;
  int key;
  int first_tile;
  int rounds;

  __device__ static Task first(const Problem& problem) { return of(problem, static_cast<int>(blockIdx.x), false); }
  __device__ bool exists(const Problem& problem) const { return job < problem.jobs; }

  __device__ int4 corner(int box) const { return {box * box_dim, key, group, sample}; }

  /// Blocks take jobs round-robin, so concurrent ones read the same queries.
  __device__ Task next(const Problem& problem) const {
    const bool has_late = problem.group_jobs < problem.key_tiles && key / tile_keys < problem.key_tiles / 2;
    return of(problem, has_late ? job : job + static_cast<int>(gridDim.x), has_late);
  }

 private:
  __device__ static Task of(const Problem& problem, int job, bool is_late) {
    const int of_all = job / problem.group_jobs;
    const int early = job % problem.group_jobs;
    const int key = (is_late ? problem.key_tiles - 1 - early : early) * tile_keys;
    const int first = min(max(key - problem.reach, 0) / tile_queries(Dim), problem.query_tiles - 1);
    return {job,
            of_all / problem.groups,
            of_all % problem.groups,
            key,
            first,
            (problem.query_tiles - first) * problem.group_heads};
  }
};

/// Counts through a task's rounds.
struct Round {
  int head;
  int tile;

  template <int Dim>
  __device__ static Round first(const Problem& problem, const Task<Dim>& task) {
    return {task.group * problem.group_heads, task.first_tile};
  }

  __device__ void advance(const Problem& problem, int first_tile) {
    if (++tile < problem.query_tiles) return;
    tile = first_tile;
    ++head;
  }

  /// Returns the tile's index among those of all heads.
  __device__ int64_t index(const Problem& problem, int sample) const {
    return (((sample * problem.groups * problem.group_heads) + head) * problem.query_tiles) + tile;
  }
};

/// Returns the descriptor of 16 rows of an MN-major operand, whose boxes have `Rows` each.
template <int Rows>
__device__ uint64_t transposed_rows(uint32_t box, int step) {
  return advanced(matrix_descriptor<row_bytes>(box, 8 * row_bytes, Rows * row_bytes), step * 16 * row_bytes);
}

}  // namespace upslope::cuda::hopper::backward
