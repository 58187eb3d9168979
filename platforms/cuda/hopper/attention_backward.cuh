#pragma once

// The warpgroups of attention's backward pass.
//
// As in FlashAttention-3 (Shah et al. 2024), a block keeps 128 keys while tiles of queries stream past, and two
// warpgroups each accumulate dK and dV of 64 keys. Their scores are transposed, so that P and dS are the register
// operands of dV = P^T dO and dK = dS^T Q. dQ = dS K needs the dS of both. A third warpgroup computes it, so that the
// two never wait for each other, and one's softmax overlaps the others' GEMMs.

#include <numbers>

#include "cuda/hopper/attention_backward_tasks.cuh"

namespace upslope::cuda::hopper::backward {

/// Loads the tiles of queries of all of a block's tasks, one at each call.
template <int Dim>
class QueryLoader {
 public:
  __device__ explicit QueryLoader(const Problem& problem)
      : task_(Task<Dim>::first(problem)), round_(Round::first(problem, task_)) {}

  /// All threads of the warpgroup call this, and the one that `issues` loads.
  __device__ void load_next(const Problem& problem, QueryTiles& tiles, bool issues) {
    if (!task_.exists(problem)) return;
    if (issues) issue(problem, tiles);
    round_.advance(problem, task_.first_tile);
    if (--task_.rounds > 0) return;
    task_ = task_.next(problem);
    round_ = Round::first(problem, task_);
    for (int channel = 0; issues && task_.exists(problem) && channel < Dim; channel += box_dim) {
      tma_prefetch(problem.k, {channel, task_.key, task_.group, task_.sample});
      tma_prefetch(problem.v, {channel, task_.key, task_.group, task_.sample});
    }
  }

 private:
  __device__ void issue(const Problem& problem, QueryTiles& tiles) const {
    constexpr int rows = tile_queries(Dim);
    constexpr uint32_t term_bytes = 2 * rows * sizeof(float);
    tiles.load((2 * query_bytes) + term_bytes, [&](uint32_t tile, Barrier arrived) {
#pragma unroll
      for (int box = 0; box < Dim / box_dim; ++box) {
        const int4 corner{box * box_dim, round_.tile * rows, round_.head, task_.sample};
        tma_load(tile + (box * rows * row_bytes), problem.q, corner, arrived);
        tma_load(tile + query_bytes + (box * rows * row_bytes), problem.dy, corner, arrived);
      }
      bulk_copy(tile + (2 * query_bytes), problem.row_terms + (round_.index(problem, task_.sample) * 2 * rows),
                term_bytes, arrived);
    });
  }

  Task<Dim> task_;
  Round round_;
};

/// Queues one half of dQ = dS K. A half is of the channels, or of the queries if there are only 64 channels.
template <int Dim>
__device__ void queue_half_of_dq(float (&dq)[32], uint32_t half, uint32_t ds, uint32_t keys) {
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < tile_keys / 16; ++step) {
    wgmma<true>(dq, transposed_rows<tile_keys>(ds + (Dim == box_dim ? half * key_box_bytes : 0), step),
                transposed_rows<tile_keys>(keys + (Dim == box_dim ? 0 : half * key_box_bytes), step), step > 0);
  }
  wgmma_commit();
}

/// The third warpgroup's work. It adds dQ to fp32 sums in L2, and one of its threads is also the block's producer.
template <int Dim>
__device__ void sum_query_gradients(const Problem& problem, SharedTiles<Dim>& shared) {
  const bool issues = threadIdx.x == consumer_threads;
  QueryLoader<Dim> loader(problem);
#pragma unroll 1
  for (int ahead = 0; ahead < 2; ++ahead) loader.load_next(problem, shared.queries, issues);
  auto coming_keys = shared.keys;
  for (auto task = Task<Dim>::first(problem); task.exists(problem); task = task.next(problem)) {
    const auto load = [&](auto& tiles, const CUtensorMap& map) {
      tiles.load(shared.key_bytes, [&](uint32_t tile, Barrier arrived) {
        for (int box = 0; box < Dim / box_dim; ++box)
          tma_load(tile + (box * key_box_bytes), map, {box * box_dim, task.key, task.group, task.sample}, arrived);
      });
    };
    if (issues) {
      load(coming_keys, problem.k);
      load(shared.values, problem.v);
    }
    __syncwarp();
    const uint32_t keys = shared.keys.consumer_wait();
    Round round = Round::first(problem, task);
#pragma unroll 1
    for (int left = task.rounds; left > 0; --left) {
      const uint32_t ds = shared.scores.wait_until_full();
      float4* const sums = problem.dq_sums + (round.index(problem, task.sample) * (tile_elements / 4)) +
                           (threadIdx.x % warpgroup_threads);
#pragma unroll
      for (uint32_t half = 0; half < 2; ++half) {
        float dq[32];
        queue_half_of_dq<Dim>(dq, half, ds, keys);
        if (half == 0) {
          loader.load_next(problem, shared.queries, issues);
          __syncwarp();
        }
        wgmma_wait<0>();
        fence_operand(dq);
        if (half == 1) shared.scores.mark_empty();
#pragma unroll
        for (int i = 0; i < 8; ++i) reduce_add(sums + (((8 * half) + i) * warpgroup_threads), &dq[4 * i]);
      }
      round.advance(problem, task.first_tile);
    }
    shared.keys.consumer_release();
  }
}

/// The work of each of the first two warpgroups.
template <int Dim>
class KeyGradients {
 public:
  __device__ KeyGradients(const Problem& problem, SharedTiles<Dim>& shared, int warpgroup)
      : problem_(problem), shared_(shared), warpgroup_(warpgroup) {}

  __device__ void run(const Task<Dim>& task) {
    Sums dk = {};
    Sums dv = {};
    Round round = Round::first(problem_, task);
    const uint32_t keys = shared_.keys.consumer_wait();
    const uint32_t values = shared_.values.consumer_wait();
    uint32_t stage = shared_.queries.consumer_wait();
    Scores scores;  // These are S and then dP, since the registers hold only one.
    Pairs pairs;    // These are P and then dS.
    const auto finish = [&] {
      wgmma_wait<0>();
      fence_operand(scores);
      fence_operand(pairs);
      fence_operand(dk);
      fence_operand(dv);
    };
    const auto queue_dv_and_dk = [&] {
      exponentiate(scores, stage, task.key, round.tile * rows);
#pragma unroll
      for (int i = 0; i < rows / 2; i += 2) pairs[i / 2] = to_pair(scores[i], scores[i + 1]);
      queue_scores(scores, values, stage + query_bytes);
      queue_sums(dv, pairs, stage + query_bytes);
      const uint32_t ds_tile = shared_.scores.wait_until_empty();
      finish();
      differentiate(pairs, scores, stage);
#pragma unroll
      for (int part = 0; part < rows / 16; ++part)
        stmatrix(ds_tile + (part / 4 * key_box_bytes) + lane_place(part % 4), &pairs[4 * part]);
      queue_sums(dk, pairs, stage);
      fence_async_proxy();
      shared_.scores.mark_full();
    };
    queue_scores(scores, keys, stage);
    wgmma_wait<0>();
    fence_operand(scores);
#pragma unroll 1
    for (int left = task.rounds; left > 1; --left) {
      queue_dv_and_dk();
      stage = shared_.queries.next().consumer_wait();
      queue_scores(scores, keys, stage);
      finish();
      shared_.queries.consumer_release();
      round.advance(problem_, task.first_tile);
    }
    shared_.keys.consumer_release();
    queue_dv_and_dk();
    shared_.values.consumer_release();
    finish();
    shared_.queries.consumer_release();
    store(dk, problem_.scale, problem_.dk, task);
    store(dv, 1, problem_.dv, task);
  }

 private:
  static constexpr int rows = tile_queries(Dim);
  static constexpr uint32_t query_box_bytes = rows * row_bytes;
  static constexpr int warp_keys = 16;
  using Scores = float[rows / 2];
  using Pairs = uint32_t[rows / 4];
  using Sums = float[Dim / 2];

  __device__ static uint32_t lane() { return threadIdx.x % warp_threads; }

  /// Issues the product of this warpgroup's keys or values with a tile's rows.
  __device__ void queue_scores(Scores& scores, uint32_t keys, uint32_t queries) const {
    const uint64_t a = matrix_descriptor<row_bytes>(keys + (warpgroup_ * key_box_bytes / 2));
    const uint64_t b = matrix_descriptor<row_bytes>(queries);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < Dim / 16; ++step) {
      const uint32_t within = step % 4 * row_bytes / 4;
      wgmma(scores, advanced(a, (step / 4 * key_box_bytes) + within),
            advanced(b, (step / 4 * query_box_bytes) + within), step > 0);
    }
    wgmma_commit();
  }

  __device__ static float2 terms_at(uint32_t stage, int which, int value) {
    return shared_at<float2>(stage + (2 * query_bytes) + (((which * rows) + column_of(value / 4 * 4)) * sizeof(float)));
  }

  __device__ void exponentiate(Scores& p, uint32_t stage, int first_key, int first_query) const {
    const float slope = problem_.scale * std::numbers::log2e_v<float>;
#pragma unroll
    for (int i = 0; i < rows / 2; i += 2) {
      const float2 offsets = terms_at(stage, 0, i);
      p[i] = fast_exp2((p[i] * slope) - offsets.x);
      p[i + 1] = fast_exp2((p[i + 1] * slope) - offsets.y);
    }
    const int last_key = first_key + (warpgroup_ * tile_keys / 2) + (tile_keys / 2) - 1;
    if (last_key < problem_.keys && last_key - first_query <= problem_.reach) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int key = first_key + (warp_in_block() * warp_keys) + row_in_warp(row);
      const int hidden = (key < problem_.keys ? key - first_query - problem_.reach : rows) - column_of(0);
#pragma unroll
      for (int i = 0; i < rows / 2; ++i) {
        if (row_of(i) == row && (i / 4 * 8) + (i % 2) < hidden) p[i] = 0;
      }
    }
  }

  /// Turns P into dS = P (dP - D). That lacks the softmax's scale, which dK and dQ get when they are rounded.
  __device__ static void differentiate(Pairs& p, const Scores& dp, uint32_t stage) {
#pragma unroll
    for (int i = 0; i < rows / 2; i += 2) {
      const float2 d = terms_at(stage, 1, i);
      p[i / 2] = to_pair(__uint_as_float(p[i / 2] << 16) * (dp[i] - d.x),
                         __uint_as_float(p[i / 2] & 0xffff0000U) * (dp[i + 1] - d.y));
    }
  }

  /// Where this lane's row of the `part`th 16 x 16 values lies in a box of all keys.
  __device__ static uint32_t lane_place(int part) {
    const uint32_t row = (warp_in_block() * warp_keys) + (lane() % warp_keys);
    return (row * row_bytes) + ((((2 * part) + (lane() / warp_keys)) ^ (lane() % 8)) * sizeof(uint4));
  }

  __device__ static void queue_sums(Sums& sums, Pairs& scores, uint32_t queries) {
    fence_operand(scores);
    fence_operand(sums);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < rows / 16; ++step)
      wgmma<true>(sums, &scores[4 * step], transposed_rows<rows>(queries, step), true);
    wgmma_commit();
  }

  /// The sums pass through the warp's own rows of the next dS tile, and leave it as whole cache lines.
  __device__ void store(const Sums& sums, float factor, const StridedRows<__nv_bfloat16>& to,
                        const Task<Dim>& task) const {
    const uint32_t staging = shared_.scores.wait_until_empty();
#pragma unroll
    for (int box = 0; box < Dim / box_dim; ++box) {
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        const float* own = &sums[(32 * box) + (8 * part)];
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[i] = to_pair(own[2 * i] * factor, own[(2 * i) + 1] * factor);
        stmatrix(staging + lane_place(part), pairs);
      }
      __syncwarp();
#pragma unroll
      for (int turn = 0; turn < 4; ++turn) {
        const uint32_t row = (warp_in_block() * warp_keys) + (4 * turn) + (lane() / 8);
        const uint4 words =
            shared_at<uint4>(staging + (row * row_bytes) + (((lane() % 8) ^ (row % 8)) * sizeof(uint4)));
        const int key = task.key + static_cast<int>(row);
        store_if(key < problem_.keys, to.at(task.sample, key, task.group) + (box * box_dim) + (lane() % 8 * vec8_size),
                 words);
      }
      __syncwarp();
    }
  }

  const Problem& problem_;
  SharedTiles<Dim>& shared_;
  int warpgroup_;
};

}  // namespace upslope::cuda::hopper::backward
