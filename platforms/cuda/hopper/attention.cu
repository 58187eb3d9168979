// Attention in bf16 with heads of 128 or 64, over all keys or over chosen tiles of them.
//
// A block has one warpgroup that loads tiles of keys and values, and two that take turns on the tensor cores with 64
// queries each. At these sizes the card runs at its power limit, so the design saves energy before anything else:
//  - two blocks share each tile, which halves the reads from L2;
//  - queries stay in registers;
//  - a row's reference for the softmax moves only when a score is far above it, so most tiles need no row maximum and
//    no rescaling.

#include <cuda_bf16.h>

#include <cmath>
#include <limits>
#include <numbers>

#include "cuda/hopper/attention.cuh"
#include "cuda/hopper/launch.h"
#include "cuda/runtime.h"
#include "upslope/core/copy.h"

namespace upslope::cuda::hopper {
namespace {

constexpr int box_dim = 64;  // the widest that a swizzled row can be
constexpr uint32_t row_bytes = box_dim * sizeof(__nv_bfloat16);
constexpr uint32_t box_bytes = tile_keys * row_bytes;
template <int Dim>
constexpr uint32_t tile_bytes = Dim / box_dim * box_bytes;
template <int Dim>
using Tiles = Ring<3, tile_bytes<Dim>, cluster_blocks>;

struct Problem {
  CUtensorMap k;
  CUtensorMap v;
  Schedule schedule;
  float* log_sum_exp;
  int keys;             // that a query sees
  float scale;          // to base 2
  float last_key_bias;  // likewise
};

constexpr float minus_infinity = -std::numeric_limits<float>::infinity();
constexpr float headroom = 16;  // weights reach 2 to this power before the reference moves

/// The running softmax of a thread's two rows.
struct Softmax {
  float reference[2] = {};
  float total[2] = {};  // of this thread's columns
  float decay[2] = {};  // what the results so far must be multiplied by, if the references moved

  /// Turns a tile's scores into weights. True if the references moved.
  __device__ bool weigh(Sums& scores, const Problem& problem, int first_key) {
#pragma unroll
    for (int i = 0; i < 64; ++i) scores[i] = (scores[i] * problem.scale) - reference[row_of(i)];
    if (const int last = problem.keys - 1 - first_key; last < tile_keys) {
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        if (column_of(i) >= last) scores[i] = column_of(i) == last ? scores[i] + problem.last_key_bias : minus_infinity;
      }
    }
    // Positive floats are ordered as their bits are, and integers have a maximum of three in one instruction.
    int highest[2] = {};
#pragma unroll
    for (int i = 0; i < 64; i += 2) {
      highest[row_of(i)] = __vimax3_s32(highest[row_of(i)], __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
    }
    const bool is_high = max(highest[0], highest[1]) > __float_as_int(headroom);
    const bool moves = first_key == 0 || __any_sync(whole_warp, is_high ? 1 : 0) != 0;
    if (moves) move_references(scores, first_key == 0);
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      scores[i] = power_of_two(scores[i]);
      total[row_of(i)] += scores[i];
    }
    return moves;
  }

  __device__ void move_references(Sums& scores, bool is_first) {
    float rise[2] = {is_first ? minus_infinity : 0, is_first ? minus_infinity : 0};
#pragma unroll
    for (int i = 0; i < 64; ++i) rise[row_of(i)] = fmaxf(rise[row_of(i)], scores[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      rise[row] = max_across(rise[row], 4);
      reference[row] += rise[row];
      decay[row] = is_first ? 0 : power_of_two(-rise[row]);
      total[row] *= decay[row];
    }
#pragma unroll
    for (int i = 0; i < 64; ++i) scores[i] -= rise[row_of(i)];
  }
};

template <int Words>
__device__ void queue_scores(Sums& scores, uint32_t (&q)[Words], uint32_t tile) {
  const uint64_t keys = matrix_descriptor<row_bytes>(tile);
  pin(q);
  begin_products();
#pragma unroll
  for (int step = 0; step < Words / 4; ++step) {
    queue_product<false>(scores, &q[4 * step], advanced(keys, (step / 4 * box_bytes) + (step % 4 * row_bytes / 4)),
                         step > 0);
  }
  commit_products();
}

template <int Count>
__device__ void queue_results(float (&results)[Count], Pairs& weights, uint32_t tile) {
  const uint64_t values = matrix_descriptor<row_bytes>(tile, 8 * row_bytes, box_bytes);
  pin(weights);
  pin(results);
  begin_products();
#pragma unroll
  for (int step = 0; step < tile_keys / 16; ++step) {
    queue_product<true>(results, &weights[4 * step], advanced(values, step * 16 * row_bytes), true);
  }
  commit_products();
}

template <int Dim>
__device__ void compute(const Problem& problem, const Job& job, Tiles<Dim>& keys, Tiles<Dim>& values, int own_turn,
                        int other_turn) {
  const Schedule& schedule = problem.schedule;
  uint32_t q[Dim / 4];
#pragma unroll
  for (int i = 0; i < Dim / 4; ++i)
    q[i] = *reinterpret_cast<const uint32_t*>(job.query(schedule, row_of(2 * i)) + column_of(2 * i));

  Sums scores = {};
  float results[Dim / 2] = {};
  Pairs weights;
  Softmax softmax;
  const auto keep_weights = [&] {
#pragma unroll
    for (int i = 0; i < 32; ++i) weights[i] = to_pair(scores[2 * i], scores[(2 * i) + 1]);
  };

  queue_scores(scores, q, keys.await_tile());
  await_products<0>();
  pin(scores);
  keys.release_tile();
  softmax.weigh(scores, problem, 0);
  keep_weights();

  // One tile's softmax runs under the last tile's product with the values, and under the other warpgroup's products.
  for (int key = tile_keys; key < problem.keys; key += tile_keys) {
    const uint32_t key_tile = keys.await_tile();
    await_signal(own_turn);
    queue_scores(scores, q, key_tile);
    queue_results(results, weights, values.await_tile());
    signal(other_turn);

    await_products<1>();
    pin(scores);
    keys.release_tile();
    const bool moved = softmax.weigh(scores, problem, key);
    pin(scores);

    // With a branch between them, ptxas cannot lift the last wait above the softmax.
    if (moved) {
      await_products<0>();
      pin(results);
#pragma unroll
      for (int i = 0; i < Dim / 2; ++i) results[i] *= softmax.decay[row_of(i)];
    }
    await_products<0>();
    pin(results);
    pin(weights);
    values.release_tile();
    keep_weights();
  }
  queue_results(results, weights, values.await_tile());
  await_products<0>();
  pin(results);
  values.release_tile();

#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float total = sum_across(softmax.total[row], 4);
    job.write(schedule, row, results, total);
    const int query = job.query_of(row);
    if (problem.log_sum_exp != nullptr && query < schedule.queries && threadIdx.x % 4 == 0) {
      problem.log_sum_exp[(((int64_t{job.sample} * schedule.heads) + job.head) * schedule.queries) + query] =
          (softmax.reference[row] + log2f(total)) * std::numbers::ln2_v<float>;
    }
  }
}

template <int Dim>
__global__ void __launch_bounds__(threads, 1) attention_kernel(const __grid_constant__ Problem problem) {
  const Schedule& schedule = problem.schedule;
  Tiles<Dim> keys(0);
  Tiles<Dim> values(1);
  // Each block fetches half of a tile, for both: of the channels, or in a narrow head of the keys.
  const auto load = [&](int index) {
    const Job job(schedule, index);
    const int half = static_cast<int>(blockIdx.x % cluster_blocks);
    const int2 corner = Dim == box_dim ? int2{0, half * tile_keys / 2} : int2{half * box_dim, 0};
    for (int turn = 0; turn < schedule.tiles; ++turn) {
      const int key = (schedule.tile_of(index, turn) * tile_keys) + corner.y;
      const auto from = [&](const CUtensorMap& map) {
        return [&](uint32_t tile, Barrier arrived) {
          broadcast_box(tile + (half * tile_bytes<Dim> / 2), map, {corner.x, key, job.head, job.sample}, arrived,
                        whole_cluster);
        };
      };
      keys.load(tile_bytes<Dim>, from(problem.k));
      values.load(tile_bytes<Dim>, from(problem.v));
    }
  };
  const auto take_turns = [&](int warpgroup) {
    const int own_turn = 1 + warpgroup;
    const int other_turn = 2 - warpgroup;
    if (warpgroup == 1) signal(other_turn);
    for_each_job<cluster_blocks>(schedule.jobs, [&](int index) {
      compute<Dim>(problem, Job(schedule, index), keys, values, own_turn, other_turn);
    });
    if (warpgroup == 0) await_signal(own_turn);
  };
  specialise([&] { for_each_job<cluster_blocks>(schedule.jobs, load); }, take_turns);
}

bool takes_heads(DType dtype, int64_t dim) { return dtype == DType::bf16 && (dim == 128 || dim == 64); }

bool takes(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& y) {
  const int64_t jobs = divide_up(q.size(1), cluster_queries) * q.size(2) * q.size(0);
  return takes_heads(q.dtype(), q.size(3)) && std::max({q.size(1), k.size(1), jobs}) < INT32_MAX / 2 &&
         has_aligned_rows(q) && has_aligned_rows(k) && has_aligned_rows(v) && has_aligned_rows(y);
}

void launch(const op::Attention& op, const Schedule& schedule, const Tensor& k, const Tensor& v, int64_t keys_seen,
            const Tensor& log_sum_exp) {
  const bool is_narrow = k.size(3) == box_dim;
  const auto halves_of = [&](const Tensor& x) {
    return boxes_of(x.transpose(1, 2), {1, 1, is_narrow ? tile_keys / 2 : tile_keys, box_dim});
  };
  const Problem problem{.k = halves_of(k),
                        .v = halves_of(v),
                        .schedule = schedule,
                        .log_sum_exp = log_sum_exp.data<float>(),
                        .keys = static_cast<int>(keys_seen),
                        .scale = op.scale * std::numbers::log2e_v<float>,
                        .last_key_bias = std::log2(static_cast<float>(op.last_key_copies))};
  const auto kernel = is_narrow ? attention_kernel<64> : attention_kernel<128>;
  const uint32_t room = is_narrow ? Tiles<64>::room_for(2) : Tiles<128>::room_for(2);
  launch_resident(reinterpret_cast<const void*>(kernel), {threads, cluster_blocks, room, schedule.jobs}, &problem, k);
}

bool attention(const op::Attention& op, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& bias,
               const Tensor& y, const Tensor& log_sum_exp) {
  if (bias || q.size(3) != 128 || !takes(q, k, v, y) || (log_sum_exp && !log_sum_exp.is_contiguous())) return false;
  launch(op, Schedule(q, k.size(1), {}, y), k, v, k.size(1), log_sum_exp);
  return true;
}

bool offers(const op::OffersLossyAttention& question) {
  return takes_heads(question.dtype, question.dim) && (!question.eight_bit || question.dim == 128) &&
         (question.kept_share == 1 || question.blocks == op::Blocks{cluster_queries, tile_keys});
}

bool lossy_attention(const op::LossyAttention& op, const Tensor& q, const Tensor& k, const Tensor& v,
                     const Tensor& kept, const Tensor& y) {
  if (!takes(q, k, v, y) || (kept && op.blocks != op::Blocks{cluster_queries, tile_keys})) return false;
  const Tensor tiles = contiguous(kept);
  const Schedule schedule(q, k.size(1), tiles, y);
  if (op.eight_bit && q.size(3) == 128) {
    eight_bit_attention(op.scale, schedule, k, v);
  } else {
    launch({op.scale, 1, false}, schedule, k, v, kept ? op.keys_seen(k.size(1), kept.size(3)) : k.size(1), {});
  }
  return true;
}

}  // namespace

void add_attention(KernelTable& table) {
  table.add(attention, KernelTable::Outputs::any_strides);
  table.add(offers);
  table.add(lossy_attention, KernelTable::Outputs::any_strides);
}

}  // namespace upslope::cuda::hopper
