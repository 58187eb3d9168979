#pragma once

// The persistent GEMM's kernel: each pair's walk through its jobs, and what it does around a job's mainloop.

#include "cuda/hopper/gemm_staging.cuh"
#include "cuda/hopper/split_k.cuh"

namespace upslope::cuda::hopper::gemm {

constexpr int sum_vectors = sizeof(Sums) / sizeof(uint4);
/// A helper hands over its sums, and then those of x.
using Partials = PartialSums<sum_vectors + (sizeof(Vec8) / sizeof(uint4)), pair_blocks>;

struct Problem {
  Layer layers[2];
  Pairs pairs;
  SplitK split;
  Partials partials;
};

/// Calls body(layer, index of the job within that layer, segment) for all of this pair's work.
template <class Body>
__device__ void for_each_own_segment(const Problem& problem, Body body) {
  const int of_first = problem.layers[0].factors.order.jobs();
  const auto layer_of = [&](int job) -> const Layer& { return problem.layers[job < of_first ? 0 : 1]; };
  problem.split.for_each_segment(
      problem.pairs.own(), problem.pairs.count, [&](int job) { return layer_of(job).factors.steps; },
      [&](const Segment& segment) {
        const int job = problem.pairs.aligned(segment.job);
        body(layer_of(job), job < of_first ? job : job - of_first, segment);
      });
}

/// Sums a transposed x over the depth. Tiles in the same rows read the same x, so they split its steps between them.
class SumsOfX {
 public:
  Vec8 totals{};

  __device__ void begin(const Layer& layer, const Job& job, int first_step) {
    const Factors& factors = layer.factors;
    if (layer.x_sums == nullptr || job.across == factors.order.across) return;
    first_ = (job.across * factors.steps / factors.order.across) - first_step;
    end_ = ((job.across + 1) * factors.steps / factors.order.across) - first_step;
    const int64_t part = (job.across * warpgroup_warps) + (warp_in_block() % warpgroup_warps);
    place_ = layer.x_sums + (part * factors.sample_tiles * block_tokens) + job.token +
             (warp_in_block() / warpgroup_warps * box_rows) + (lane() % 8 * vec8_size);
  }

  __device__ void add(int step, uint32_t box) {
    if (step < first_ || step >= end_) return;
    // Eight threads take each row of a box, whose vectors are swizzled.
    const uint32_t thread = threadIdx.x % warpgroup_threads;
    const uint32_t own = (thread / 8 * row_bytes) + (((thread % 8) ^ (thread / 8 % 8)) * sizeof(uint4));
#pragma unroll
    for (uint32_t at = 0; at < box_bytes; at += warpgroup_threads / 8 * row_bytes) {
      const Vec8 terms = load_vec8(&shared_at<Bf16>(box + at + own));
      for (int i = 0; i < vec8_size; ++i) totals.at[i] += terms.at[i];
    }
    __syncwarp();
  }

  __device__ void store() {
    if (place_ == nullptr) return;
    for (float& total : totals.at) {
      total += __shfl_xor_sync(full_warp_mask, total, 8);
      total += __shfl_xor_sync(full_warp_mask, total, 16);
    }
    if (lane() < 8) store_vec8(place_, totals);
  }

 private:
  int first_ = 0;
  int end_ = 0;
  float* place_ = nullptr;
};

template <class F>
__device__ void hand_over(const Partials& partials, int slot, const Sums& sums, const Vec8& x_totals) {
  uint4* const to = partials.place_of(slot);
#pragma unroll
  for (int i = 0; i < sum_vectors; ++i)
    to[i * warp_threads] = {sums[4 * i], sums[(4 * i) + 1], sums[(4 * i) + 2], sums[(4 * i) + 3]};
#pragma unroll
  for (int i = 0; F::is_x_transposed && i < vec8_size; ++i)
    reinterpret_cast<float*>(to + ((sum_vectors + (i / 4)) * warp_threads))[i % 4] = x_totals.at[i];
  partials.publish(slot);
}

template <class F>
__device__ void add_partials(const Partials& partials, int slot, Sums& sums, Vec8& x_totals) {
  partials.await(slot);
  const uint4* const from = partials.place_of(slot);
  const auto add = [](uint32_t& sum, uint32_t part) {
    sum = F::type == DType::i8 ? sum + part : __float_as_uint(__uint_as_float(sum) + __uint_as_float(part));
  };
#pragma unroll
  for (int i = 0; i < sum_vectors; ++i) {
    const uint4 parts = __ldcg(from + (i * warp_threads));
    add(sums[4 * i], parts.x);
    add(sums[(4 * i) + 1], parts.y);
    add(sums[(4 * i) + 2], parts.z);
    add(sums[(4 * i) + 3], parts.w);
  }
#pragma unroll
  for (int i = 0; F::is_x_transposed && i < vec8_size; ++i)
    x_totals.at[i] += __ldcg(reinterpret_cast<const float*>(from + ((sum_vectors + (i / 4)) * warp_threads)) + (i % 4));
}

template <class F, class Epilogue>
__device__ void compute(const Problem& problem, const Layer& layer, int index, const Segment& segment, int warpgroup,
                        Tiles& tiles, PendingTile<Epilogue>& pending) {
  Scaling<F::type, Epilogue> scaling;
  bool is_prepared = false;
  const auto prepare = [&] {
    const Job job = Job::of(layer.factors, index);
    pending.expect(layer, job);
    scaling.load(layer, job, pending.staging(), pending.registers());
    is_prepared = true;
  };

  SumsOfX x_sums;
  if constexpr (F::is_x_transposed) x_sums.begin(layer, Job::of(layer.factors, index), segment.first_step);
  // A turn can outlast a step. So a long mainloop spreads them out, and the two warpgroups take theirs alternately.
  const int room = segment.steps / (pending.turns + 1);
  const int short_period = room >= 2 ? 2 : 1;
  const int period = room >= 4 ? 4 : short_period;
  const auto has_turn = [&](int step) {
    return !is_prepared && ((step + 1 + (warpgroup * period / 2)) & (period - 1)) == 0;
  };
  typename Epilogue::Fetched inputs{};
  Sums sums;
  multiply<F>(
      sums, segment.steps, warpgroup, Sharing(problem.pairs, segment.job), tiles,
      [&](int step) {
        if (has_turn(step)) pending.fetch(inputs);
      },
      [&](int step, uint32_t box) {
        if constexpr (F::is_x_transposed) x_sums.add(step, box);
        if (!has_turn(step)) return;
        if (pending.is_written()) {
          prepare();
        } else {
          pending.take_turn(inputs);
        }
      });
  if (!is_prepared) {
    pending.finish();
    prepare();
  }
  if (segment.is_partial()) {
    hand_over<F>(problem.partials, segment.slot, sums, x_sums.totals);
    pending.forget();
    return;
  }
#pragma unroll 1
  for (int part = 0; part < segment.incoming; ++part)
    add_partials<F>(problem.partials, segment.slot + part, sums, x_sums.totals);
  if constexpr (F::is_x_transposed) x_sums.store();
  pending.take(scaling, sums);
}

template <class F, class Epilogue>
__global__ void __launch_bounds__(threads_for(2), 1) gemm_kernel(const __grid_constant__ Problem problem) {
  Tiles tiles(0, 0, Sharing::signalled_blocks(problem.pairs));
  const auto load = [&](const Layer& layer, int index, const Segment& segment) {
    load_factors<F>(layer.factors, Job::of(layer.factors, index), Sharing(problem.pairs, segment.job),
                    segment.first_step, segment.steps, tiles);
  };
  const auto consume = [&](int warpgroup) {
    PendingTile<Epilogue> pending;
    for_each_own_segment(problem, [&](const Layer& layer, int index, const Segment& segment) {
      compute<F>(problem, layer, index, segment, warpgroup, tiles, pending);
    });
    pending.finish();
  };
  warp_specialize<2, 40>([&] { for_each_own_segment(problem, load); }, consume, problem.pairs.first > 0);
}

}  // namespace upslope::cuda::hopper::gemm
