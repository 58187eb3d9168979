// Attention in bf16 with heads of 128 or 64, over all keys or over chosen tiles of them.
//
// A block has a producer warpgroup for keys and values, and two or three consumers with 64 queries each. One's softmax
// overlaps the others' GEMMs. At these sizes the card runs at its power limit, so the design saves energy before
// anything else:
//  - two blocks share each tile, which halves the reads from L2;
//  - queries stay in registers, where they fit;
//  - a row's reference for the softmax moves only when its weights come out far too large, so most tiles need no row
//    maximum and no rescaling.

#include <cuda_bf16.h>

#include <cmath>
#include <limits>
#include <numbers>
#include <type_traits>

#include "cuda/ampere/attention.cuh"
#include "cuda/hopper/attention.cuh"
#include "cuda/hopper/launch.h"
#include "cuda/runtime.h"
#include "upslope/core/copy.h"
#include "upslope/core/environment.h"

namespace upslope::cuda::hopper {
namespace {

constexpr uint32_t box_bytes = tile_keys * row_bytes;
template <int Dim>
constexpr uint32_t tile_bytes = Dim / box_dim * box_bytes;
// Queries share the keys' pipeline.
template <int Dim>
using Tiles = TmaPipeline<3, std::max(tile_bytes<Dim>, band_bytes(Dim)), cluster_blocks, warpgroups_for(Dim)>;

// After the two pipelines, shared memory holds a tile of outputs and, for heads of 64, a tile of queries.
template <int Dim>
constexpr uint32_t shared_bytes = Tiles<Dim>::shared_bytes_for(2) + ((Dim == box_dim ? 2 : 1) * band_bytes(Dim));
template <int Dim>
__device__ uint32_t band_at(int index) {
  return shared_start() + (2 * Tiles<Dim>::bytes) + (index * band_bytes(Dim));
}

struct Problem {
  CUtensorMap k;
  CUtensorMap v;
  Schedule schedule;
  float* log_sum_exp;
  int keys;             // The number of keys that a query sees.
  float scale;          // The softmax scale times log2(e).
  float last_key_bias;  // log2 of the last key's multiplicity.
};

constexpr float minus_infinity = -std::numeric_limits<float>::infinity();
constexpr float headroom = 0x1p20F;  // The reference moves once a thread's weights in a tile sum to more than this.

/// The online softmax of a thread's two rows.
struct Softmax {
  float reference[2] = {};
  float total[2] = {};  // The sum covers only this thread's columns.

  /// Turns a tile's scores into weights, and rescales the accumulated output if the references move.
  template <int Count>
  __device__ void weigh(Accumulator& scores, const Problem& problem, int first_key, FragmentA& weights,
                        float (&results)[Count]) {
    // The base-2 exponent is score * slope - offset. The rare paths first store it in place of the score.
    float slope = problem.scale;
    float offset[2] = {reference[0], reference[1]};
    const auto make_powers = [&] {
#pragma unroll
      for (int i = 0; i < 64; ++i) scores[i] = (scores[i] * slope) - offset[row_of(i)];
      slope = 1;
      offset[0] = offset[1] = 0;
    };
    if (const int last = problem.keys - 1 - first_key; last < tile_keys) {
      make_powers();
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        if (column_of(i) >= last) scores[i] = column_of(i) == last ? scores[i] + problem.last_key_bias : minus_infinity;
      }
    }
    float sums[2] = {};
    const auto exponentiate = [&] {
#pragma unroll
      for (int i = 0; i < 64; i += 2) {
        const float low = fast_exp2((scores[i] * slope) - offset[row_of(i)]);
        const float high = fast_exp2((scores[i + 1] * slope) - offset[row_of(i)]);
        sums[row_of(i)] = i < 4 ? low + high : sums[row_of(i)] + (low + high);
        weights[i / 2] = to_pair(low, high);
      }
    };
    if (first_key > 0) exponentiate();
    if (first_key == 0 || __any_sync(full_warp_mask, fmaxf(sums[0], sums[1]) > headroom ? 1 : 0) != 0) {
      make_powers();
      move_references(scores, first_key == 0, offset, results);
      exponentiate();
    }
    total[0] += sums[0];
    total[1] += sums[1];
  }

  /// Moves each row's reference to its largest exponent, and returns the change in `rise`.
  template <int Count>
  __device__ void move_references(const Accumulator& powers, bool is_first, float (&rise)[2], float (&results)[Count]) {
    rise[0] = rise[1] = is_first ? minus_infinity : 0;
#pragma unroll
    for (int i = 0; i < 64; ++i) rise[row_of(i)] = fmaxf(rise[row_of(i)], powers[i]);
    float decay[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      rise[row] = group_max(rise[row], 4);
      reference[row] += rise[row];
      decay[row] = is_first ? 0 : fast_exp2(-rise[row]);
      total[row] *= decay[row];
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) results[i] *= decay[row_of(i)];
  }
};

/// A warpgroup's queries of 128 channels, in its registers.
class WideQueries {
 public:
  __device__ WideQueries(uint32_t tile, int /*warpgroup*/) {
#pragma unroll
    for (int i = 0; i < 32; ++i) pairs_[i] = query_channels<128, uint32_t>(tile, row_of(2 * i), column_of(2 * i));
    __syncwarp();
  }

  __device__ void queue_scores(Accumulator& scores, uint32_t tile) {
    const uint64_t keys = matrix_descriptor<row_bytes>(tile);
    fence_operand(pairs_);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      wgmma<false>(scores, &pairs_[4 * step], advanced(keys, (step / 4 * box_bytes) + (step % 4 * row_bytes / 4)),
                   step > 0);
    }
    wgmma_commit();
  }

 private:
  FragmentA pairs_;
};

/// A warpgroup's queries of 64 channels, in shared memory: three warpgroups have no registers to spare.
class NarrowQueries {
 public:
  __device__ NarrowQueries(uint32_t tile, int warpgroup)
      : matrix_(matrix_descriptor<row_bytes>(band_at<box_dim>(1) + (warpgroup * warpgroup_warps * warp_bytes))) {
    const uint32_t first = (warp_in_block() * warp_bytes) + (threadIdx.x % warp_threads * sizeof(uint4));
#pragma unroll
    for (uint32_t at = 0; at < warp_bytes; at += warp_threads * sizeof(uint4)) {
      shared_at<uint4>(band_at<box_dim>(1) + first + at) = shared_at<uint4>(tile + first + at);
    }
    fence_async_proxy();
    sync_warpgroup(1 + warpgroup);
  }

  __device__ void queue_scores(Accumulator& scores, uint32_t tile) const {
    const uint64_t keys = matrix_descriptor<row_bytes>(tile);
    wgmma_fence();
#pragma unroll
    for (uint32_t at = 0; at < row_bytes; at += row_bytes / 4) {
      wgmma(scores, advanced(matrix_, at), advanced(keys, at), at > 0);
    }
    wgmma_commit();
  }

 private:
  static constexpr uint32_t warp_bytes = warp_queries * row_bytes;
  uint64_t matrix_;
};

template <int Count>
__device__ void queue_results(float (&results)[Count], FragmentA& weights, uint32_t tile) {
  const uint64_t values = matrix_descriptor<row_bytes>(tile, 8 * row_bytes, box_bytes);
  fence_operand(weights);
  fence_operand(results);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < tile_keys / 16; ++step) {
    wgmma<true>(results, &weights[4 * step], advanced(values, step * 16 * row_bytes), true);
  }
  wgmma_commit();
}

template <int Dim, bool InFp8>
__device__ void compute(const Problem& problem, int index, Tiles<Dim>& keys, Tiles<Dim>& values, int warpgroup) {
  const Schedule& schedule = problem.schedule;
  const float2 result_scales = Job<Dim>(schedule, index).template choose_scales<InFp8>(schedule);
  std::conditional_t<Dim == box_dim, NarrowQueries, WideQueries> queries(keys.consumer_wait(), warpgroup);
  keys.consumer_release();

  Accumulator scores = {};
  float results[Dim / 2] = {};
  FragmentA weights;
  Softmax softmax;
  queries.queue_scores(scores, keys.consumer_wait());
  wgmma_wait<0>();
  fence_operand(scores);
  keys.consumer_release();
  softmax.weigh(scores, problem, 0, weights, results);

  // Each tile is awaited one iteration ahead, while the wgmmas run.
  uint32_t value_tile = values.consumer_wait();
  uint32_t key_tile = tile_keys < problem.keys ? keys.consumer_wait() : 0;
  for (int key = tile_keys; key < problem.keys; key += tile_keys) {
    __builtin_assume(key > 0);
    queue_results(results, weights, value_tile);
    queries.queue_scores(scores, key_tile);
    value_tile = values.next().consumer_wait();
    if (key + tile_keys < problem.keys) key_tile = keys.next().consumer_wait();
    wgmma_wait<0>();
    fence_operand(scores);
    fence_operand(results);
    fence_operand(weights);
    values.consumer_release();
    keys.consumer_release();
    softmax.weigh(scores, problem, key, weights, results);
  }
  queue_results(results, weights, value_tile);
  wgmma_wait<0>();
  fence_operand(results);
  values.consumer_release();

  const float totals[2] = {group_sum(softmax.total[0], 4), group_sum(softmax.total[1], 4)};
  const auto job = Job<Dim>::again(schedule, index);
  job.template write<InFp8>(schedule, results, totals, result_scales, band_at<Dim>(0));
  job.write_log_sum_exp(schedule, problem.log_sum_exp,
                        [&](int row) { return softmax.reference[row] + log2f(totals[row]); });
}

template <int Dim, bool InFp8>
__global__ void __launch_bounds__(threads_for(warpgroups_for(Dim)), 1)
    attention_kernel(const __grid_constant__ Problem problem) {
  const Schedule& schedule = problem.schedule;
  Tiles<Dim> keys(0);
  Tiles<Dim> values(1);
  // Half of a tile is half the channels, or half the keys for heads of 64.
  const auto load = [&](int index) {
    const Job<Dim> job(schedule, index);
    job.load_queries(schedule, keys);
    for (int turn = 0; turn < schedule.tiles; ++turn) {
      const int key = schedule.tile_of(index, turn) * tile_keys;
      const auto from = [&](const CUtensorMap& map) {
        return [&](uint32_t tile, Barrier arrived) {
          load_halves(job.is_tail, [&](int half, uint16_t blocks) {
            const int2 corner = Dim == box_dim ? int2{0, half * tile_keys / 2} : int2{half * box_dim, 0};
            tma_load_multicast(tile + (half * tile_bytes<Dim> / 2), map,
                               {corner.x, key + corner.y, job.head, job.sample}, arrived, blocks);
          });
        };
      };
      keys.load(tile_bytes<Dim>, from(problem.k));
      values.load(tile_bytes<Dim>, from(problem.v));
    }
  };
  const auto attend = [&](int warpgroup) {
    for_each_job<cluster_blocks>(schedule.jobs,
                                 [&](int index) { compute<Dim, InFp8>(problem, index, keys, values, warpgroup); });
    tma_store_wait();
  };
  warp_specialize<warpgroups_for(Dim)>([&] { for_each_job<cluster_blocks>(schedule.jobs, load); }, attend);
}

bool takes_heads(DType dtype, int64_t dim) { return dtype == DType::bf16 && (dim == 128 || dim == 64); }

bool takes(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& y) {
  const int64_t jobs = divide_up(q.size(1), cluster_queries(q.size(3))) * q.size(2) * q.size(0);
  return takes_heads(q.dtype(), q.size(3)) && std::max({q.size(1), k.size(1), jobs}) < INT32_MAX / 2 &&
         has_aligned_rows(q) && has_aligned_rows(k) && has_aligned_rows(v) && has_aligned_rows(y);
}

void launch(const op::Attention& op, const Schedule& schedule, const Tensor& k, const Tensor& v, int64_t keys_seen,
            const Tensor& log_sum_exp) {
  const bool is_narrow = k.size(3) == box_dim;
  const auto halves_of = [&](const Tensor& x) {
    return make_tensor_map(x.transpose(1, 2), {1, 1, is_narrow ? tile_keys / 2 : tile_keys, box_dim});
  };
  const Problem problem{.k = halves_of(k),
                        .v = halves_of(v),
                        .schedule = schedule,
                        .log_sum_exp = log_sum_exp.data<float>(),
                        .keys = static_cast<int>(keys_seen),
                        .scale = op.scale * std::numbers::log2e_v<float>,
                        .last_key_bias = std::log2(static_cast<float>(op.last_key_copies))};
  auto kernel = is_narrow ? attention_kernel<64, false> : attention_kernel<128, false>;
  if (schedule.is_in_fp8()) kernel = is_narrow ? attention_kernel<64, true> : attention_kernel<128, true>;
  const uint32_t room = is_narrow ? shared_bytes<64> : shared_bytes<128>;
  launch_persistent(reinterpret_cast<const void*>(kernel),
                    {threads_for(warpgroups_for(k.size(3))), cluster_blocks, room, schedule.jobs}, &problem, k);
}

bool attention(const op::Attention& op, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& bias,
               const Tensor& y, const Tensor& log_sum_exp) {
  if (bias || !takes(q, k, v, y) || (log_sum_exp && !log_sum_exp.is_contiguous())) return false;
  launch(op, Schedule(q, k.size(1), {}, y), k, v, k.size(1), log_sum_exp);
  return true;
}

/// Narrower heads can be padded for the 8-bit kernel. That is slower, but shows the quality loss on a small model.
bool widens_heads() { return switched_on("UPSLOPE_CUDA_WIDEN_HEADS"); }

Tensor widened(const Tensor& x) {
  Tensor wide({x.shape().with(3, 128), x.dtype()}, x.device());
  check(cudaMemsetAsync(wide.data(), 0, wide.bytes(), stream_of(wide)), "clearing memory");
  copy(x, wide.narrow(3, 0, x.size(3)));
  return wide;
}

bool offers(const op::OffersLossyAttention& question) {
  return takes_heads(question.dtype, question.dim) && (!question.eight_bit || question.dim == 128 || widens_heads()) &&
         (question.kept_share == 1 || question.blocks == op::Blocks{cluster_queries(question.dim), tile_keys});
}

bool lossy_attention(const op::LossyAttention& op, const Tensor& q, const Tensor& k, const Tensor& v,
                     const Tensor& least, const Tensor& y, const Tensor& scales) {
  if (!takes(q, k, v, y)) return false;
  if (op.eight_bit && q.size(3) < 128 && widens_heads()) {
    const Tensor wide({q.shape().with(3, 128), y.dtype()}, q.device());
    if (!lossy_attention(op, widened(q), widened(k), widened(v), least, wide, scales)) return false;
    copy(wide.narrow(3, 0, q.size(3)), y);
    return true;
  }
  const OwnedResultScales result_scales(least, scales);
  const Schedule schedule(q, k.size(1), {}, y, result_scales);
  if (op.eight_bit && q.size(3) == 128) {
    eight_bit_attention(op.scale, schedule, k, v, centre_of_keys(k), {});
  } else {
    raise_to_values(v, result_scales.of_values);
    launch({op.scale, op.last_key_copies, false}, schedule, k, v, k.size(1), {});
  }
  return true;
}

/// These kernels attend to the kept blocks, and a portable one then adds the means of the others.
bool sparse_attention(const op::SparseAttention& op, const Tensor& q, const Tensor& k, const Tensor& v,
                      const Tensor& kept, const Tensor& key_means, const Tensor& least, const Tensor& y,
                      const Tensor& scales) {
  static_assert(ampere::sparse_blocks == op::Blocks{cluster_queries(128), tile_keys});
  if (!takes(q, k, v, y) || q.size(3) != 128 || op.blocks != ampere::sparse_blocks) return false;
  const OwnedResultScales result_scales(least, scales);
  const ampere::Arguments rest{.scale = op.scale,
                               .q = q,
                               .k = k,
                               .v = v,
                               .y = y,
                               .scales = result_scales,
                               .centre = op.eight_bit ? centre_of_keys(k) : Tensor(),
                               .kept = contiguous(kept),
                               .key_means = key_means,
                               .partial = scales ? Tensor(q.spec(), q.device()) : y,
                               .log_sum_exp = Tensor({{q.size(0), q.size(2), q.size(1)}, DType::f32}, q.device())};
  const Schedule schedule(q, k.size(1), rest.kept, rest.partial, {.of_values = result_scales.of_values});
  if (op.eight_bit) {
    eight_bit_attention(op.scale, schedule, k, v, rest.centre, rest.log_sum_exp);
  } else {
    launch({op.scale, 1, false}, schedule, k, v, op.blocks.keys_seen(k.size(1), kept.size(3)), rest.log_sum_exp);
  }
  ampere::attend(rest);
  return true;
}

}  // namespace

void add_attention(KernelTable& table) {
  table.add(attention, KernelTable::Outputs::any_strides);
  table.add(offers);
  table.add(lossy_attention, KernelTable::Outputs::any_strides);
  table.add(sparse_attention, KernelTable::Outputs::any_strides);
}

}  // namespace upslope::cuda::hopper
