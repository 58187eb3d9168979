#pragma once

// The three warpgroups that compute attention's backward pass.
//
// As in FlashAttention-3 (Shah et al. 2024), a block keeps 128 keys while tiles of queries stream past, and two
// warpgroups each accumulate dK and dV of 64 keys. Their scores are transposed, so that P and dS are the register
// operands of dV = P^T dO and dK = dS^T Q. dQ = dS K needs the dS of both. A third warpgroup computes it, so that the
// two never wait for each other, and one's softmax overlaps the others' GEMMs.

#include <numbers>

#include "cuda/hopper/attention_backward_tasks.cuh"

namespace upslope::cuda::hopper::backward {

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

/// The third warpgroup's work. Each warp adds its part of dQ to fp32 sums in L2.
template <int Dim>
__device__ void sum_query_gradients(const Problem& problem, SharedTiles<Dim>& shared) {
  constexpr int part_vectors = dq_vectors * warp_threads;
  const int warp = __shfl_sync(full_warp_mask, warp_in_block() % warpgroup_warps, 0);
  const uint32_t staging = shared.dq + (warp * part_vectors * sizeof(float4));
  // This goes by TMA, because a thread's own atomics would hold up the other warpgroups' use of shared memory.
  const auto add = [&](const float (&dq)[32], float4* sums) {
    tma_store_wait();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < dq_vectors; ++i) {
      shared_at<float4>(staging + (((i * warp_threads) + lane()) * sizeof(float4))) = {
          dq[4 * i], dq[(4 * i) + 1], dq[(4 * i) + 2], dq[(4 * i) + 3]};
    }
    fence_async_proxy();
    __syncwarp();
    if (lane() == 0) bulk_add(sums, staging, part_vectors * sizeof(float4));
  };
  for (auto task = Task<Dim>::first(problem); task.exists(problem); task = task.next(problem)) {
    const uint32_t keys = shared.keys.consumer_wait();
    Round round = Round::first(problem, task);
#pragma unroll 1
    for (int left = task.rounds; left > 0; --left) {
      const uint32_t ds = shared.scores.wait_until_full();
      float4* const sums = problem.dq_sums + (round.index(problem, task.sample) * (tile_elements / 4));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float dq[32];
        queue_half_of_dq<Dim>(dq, half, ds, keys);
        wgmma_wait<0>();
        fence_operand(dq);
        if (half == 1) shared.scores.mark_empty();
        if (half == 1 && left == 1) shared.keys.consumer_release();
        add(dq, sums + (((half * warpgroup_warps) + warp) * part_vectors));
      }
      round.advance(problem, task.first_tile);
    }
  }
  tma_store_wait();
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
    Scores scores;  // These are S, P and then dP, since the registers hold only one.
    Pairs pairs;    // These are P and then dS, in bf16.
    Round round = Round::first(problem_, task);
    const uint32_t keys = shared_.keys.consumer_wait();
    const uint32_t values = shared_.values.consumer_wait();
    uint32_t stage = shared_.queries.consumer_wait();
    const auto finish = [&] {
      wgmma_wait<0>();
      fence_operand(scores);
      fence_operand(pairs);
      fence_operand(dk);
      fence_operand(dv);
    };
    const auto compute_dv_and_ds = [&] {
#pragma unroll
      for (int i = 0; i < rows / 2; i += 2) pairs[i / 2] = to_pair(scores[i], scores[i + 1]);
      queue_scores(scores, values, stage + query_bytes);
      queue_sums(dv, pairs, stage + query_bytes);
      const uint32_t ds_tile = shared_.scores.wait_until_empty();
      finish();
      differentiate(pairs, scores, stage);
#pragma unroll
      for (int part = 0; part < rows / 16; ++part) stmatrix(ds_tile + lane_place(part), &pairs[4 * part]);
    };
    const auto queue_dk = [&] {
      queue_sums(dk, pairs, stage);
      fence_async_proxy();
      shared_.scores.mark_full();
    };
    queue_scores(scores, keys, stage);
    wgmma_wait<0>();
    fence_operand(scores);
    exponentiate(scores, stage, task.key, round.tile * rows);
#pragma unroll 1
    for (int left = task.rounds; left > 1; --left) {
      compute_dv_and_ds();
      // The next round's S goes first, so that its softmax overlaps this round's dK.
      round.advance(problem_, task.first_tile);
      const uint32_t next = shared_.queries.next().consumer_wait();
      queue_scores(scores, keys, next);
      queue_dk();
      stage = next;
      wgmma_wait<1>();
      fence_operand(scores);
      exponentiate(scores, stage, task.key, round.tile * rows);
      fence_operand(scores);
      finish();
      shared_.queries.consumer_release();
    }
    shared_.keys.consumer_release();
    compute_dv_and_ds();
    queue_dk();
    shared_.values.consumer_release();
    stage_sums(dv, 1, shared_.queries.next().consumer_wait());
    finish();
    queries_read().wait();
    stage_sums(dk, problem_.scale, stage);
    fence_async_proxy();
    gradients_staged().arrive();
    shared_.queries = shared_.queries.next().next();
  }

 private:
  static constexpr int rows = tile_queries(Dim);
  static constexpr uint32_t query_box_bytes = rows * row_bytes;
  static constexpr int warp_keys = 16;
  using Scores = float[rows / 2];
  using Pairs = uint32_t[rows / 4];
  using Sums = float[Dim / 2];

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
      p[i / 2] = to_pair(low_of(p[i / 2]) * (dp[i] - d.x), high_of(p[i / 2]) * (dp[i + 1] - d.y));
    }
  }

  /// Where this lane's row of the `part`th 16 x 16 values lies, in a tile with a row for each key.
  __device__ static uint32_t lane_place(int part) {
    const uint32_t row = (warp_in_block() * warp_keys) + (threadIdx.x % warp_keys);
    const uint32_t vector = (part % 4 * 2) + (threadIdx.x % warp_threads / warp_keys);
    return (part / 4 * key_box_bytes) + (row * row_bytes) + ((vector ^ (threadIdx.x % 8)) * sizeof(uint4));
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

  /// Rounds the warp's sums into its own rows of a tile of keys.
  __device__ static void stage_sums(const Sums& sums, float factor, uint32_t staging) {
#pragma unroll
    for (int part = 0; part < Dim / 16; ++part) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs[i] = to_pair(sums[(8 * part) + (2 * i)] * factor, sums[(8 * part) + (2 * i) + 1] * factor);
      stmatrix(staging + lane_place(part), pairs);
    }
  }

  const Problem& problem_;
  SharedTiles<Dim>& shared_;
  int warpgroup_;
};

}  // namespace upslope::cuda::hopper::backward
