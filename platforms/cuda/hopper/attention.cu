// Attention in bf16 with heads of 128.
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

#include "cuda/hopper/launch.h"
#include "cuda/hopper/ring.cuh"
#include "cuda/runtime.h"
#include "upslope/core/op_attributes.h"

namespace upslope::cuda::hopper {
namespace {

constexpr int dim = 128;
constexpr int tile_keys = 128;
constexpr int box_dim = 64;  // the widest that a swizzled row can be, so a tile is two boxes
constexpr uint32_t row_bytes = box_dim * sizeof(__nv_bfloat16);
constexpr uint32_t box_bytes = tile_keys * row_bytes;
constexpr uint32_t tile_bytes = 2 * box_bytes;
constexpr int warp_queries = 16;
constexpr int cluster_blocks = 2;
constexpr int cluster_queries = cluster_blocks * computing_warps * warp_queries;
using Tiles = Ring<3, tile_bytes, cluster_blocks>;

struct Problem {
  CUtensorMap k;
  CUtensorMap v;
  const __nv_bfloat16* q;
  int64_t q_strides[3];  // batch, token, head
  __nv_bfloat16* y;
  float* log_sum_exp;
  int queries;
  int keys;
  int heads;
  int bands;  // of cluster_queries, in each head
  int jobs;
  float scale;          // to base 2
  float last_key_bias;  // likewise
};

constexpr float minus_infinity = -std::numeric_limits<float>::infinity();
constexpr float headroom = 16;  // weights reach 2 to this power before the reference moves

/// One cluster's piece of work. Clusters take jobs in turn, so those that run together read the same head.
struct Job {
  int band;
  int head;
  int sample;

  __device__ Job(const Problem& problem, int index)
      : band(index % problem.bands),
        head(index / problem.bands % problem.heads),
        sample(index / problem.bands / problem.heads) {}
};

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

__device__ void queue_scores(Sums& scores, Pairs& q, uint32_t tile) {
  const uint64_t keys = matrix_descriptor<row_bytes>(tile);
  pin(q);
  begin_products();
#pragma unroll
  for (int step = 0; step < dim / 16; ++step) {
    queue_product<false>(scores, &q[4 * step], advanced(keys, (step / 4 * box_bytes) + (step % 4 * row_bytes / 4)),
                         step > 0);
  }
  commit_products();
}

__device__ void queue_results(Sums& results, Pairs& weights, uint32_t tile) {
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

__device__ void compute(const Problem& problem, const Job& job, Tiles& keys, Tiles& values, int own_turn,
                        int other_turn) {
  const int warp = static_cast<int>((blockIdx.x % cluster_blocks * computing_warps) + (threadIdx.x / warp_threads));
  const int first_query =
      (job.band * cluster_queries) + (warp * warp_queries) + static_cast<int>(threadIdx.x % warp_threads / 4);
  const auto query_of = [&](int row) { return first_query + (8 * row); };

  Pairs q;
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int64_t query = min(query_of(row_of(2 * i)), problem.queries - 1);
    const int64_t start =
        (job.sample * problem.q_strides[0]) + (query * problem.q_strides[1]) + (job.head * problem.q_strides[2]);
    q[i] = *reinterpret_cast<const uint32_t*>(problem.q + start + column_of(2 * i));
  }

  Sums scores = {};
  Sums results = {};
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
      for (int i = 0; i < 64; ++i) results[i] *= softmax.decay[row_of(i)];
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
    const float inverse = 1 / total;
    const int64_t query = query_of(row);
    if (query >= problem.queries) continue;
    __nv_bfloat16* y =
        problem.y + (((((int64_t{job.sample} * problem.queries) + query) * problem.heads) + job.head) * dim);
#pragma unroll
    for (int i = 2 * row; i < 64; i += 4) {
      *reinterpret_cast<uint32_t*>(y + column_of(i)) = to_pair(results[i] * inverse, results[i + 1] * inverse);
    }
    if (problem.log_sum_exp != nullptr && threadIdx.x % 4 == 0) {
      problem.log_sum_exp[(((int64_t{job.sample} * problem.heads) + job.head) * problem.queries) + query] =
          (softmax.reference[row] + log2f(total)) * std::numbers::ln2_v<float>;
    }
  }
}

__global__ void __launch_bounds__(threads, 1) attention_kernel(const __grid_constant__ Problem problem) {
  Tiles keys(0);
  Tiles values(1);
  const auto for_each_job = [&](auto body) {
    const int clusters = static_cast<int>(gridDim.x / cluster_blocks);
    for (int index = static_cast<int>(blockIdx.x / cluster_blocks); index < problem.jobs; index += clusters)
      body(Job(problem, index));
  };
  // Each block fetches one box of a tile, for both.
  const auto load = [&](const Job& job) {
    const int box = static_cast<int>(blockIdx.x % cluster_blocks);
    for (int key = 0; key < problem.keys; key += tile_keys) {
      const auto from = [&](const CUtensorMap& map) {
        return [&](uint32_t tile, Barrier arrived) {
          broadcast_box(tile + (box * box_bytes), map, {box * box_dim, key, job.head, job.sample}, arrived,
                        (1 << cluster_blocks) - 1);
        };
      };
      keys.load(tile_bytes, from(problem.k));
      values.load(tile_bytes, from(problem.v));
    }
  };
  const auto take_turns = [&](int warpgroup) {
    const int own_turn = 1 + warpgroup;
    const int other_turn = 2 - warpgroup;
    if (warpgroup == 1) signal(other_turn);
    for_each_job([&](const Job& job) { compute(problem, job, keys, values, own_turn, other_turn); });
    if (warpgroup == 0) await_signal(own_turn);
  };
  specialise([&] { for_each_job(load); }, take_turns);
}

bool attention(const op::Attention& op, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& bias,
               const Tensor& y, const Tensor& log_sum_exp) {
  const int64_t bands = divide_up(q.size(1), cluster_queries);
  const int64_t jobs = bands * q.size(2) * q.size(0);
  const bool fits = std::max({q.size(1), k.size(1), jobs}) < INT32_MAX / 2;
  if (q.dtype() != DType::bf16 || q.size(3) != dim || bias || !fits) return false;
  if (!has_aligned_rows(q) || !has_aligned_rows(k) || !has_aligned_rows(v)) return false;

  const auto tiles_of = [](const Tensor& x) { return boxes_of(x.transpose(1, 2), {1, 1, tile_keys, box_dim}); };
  const Problem problem{.k = tiles_of(k),
                        .v = tiles_of(v),
                        .q = q.data<__nv_bfloat16>(),
                        .q_strides = {q.stride(0), q.stride(1), q.stride(2)},
                        .y = y.data<__nv_bfloat16>(),
                        .log_sum_exp = log_sum_exp.data<float>(),
                        .queries = static_cast<int>(q.size(1)),
                        .keys = static_cast<int>(k.size(1)),
                        .heads = static_cast<int>(q.size(2)),
                        .bands = static_cast<int>(bands),
                        .jobs = static_cast<int>(jobs),
                        .scale = op.scale * std::numbers::log2e_v<float>,
                        .last_key_bias = std::log2(static_cast<float>(op.last_key_copies))};
  launch_resident(reinterpret_cast<const void*>(attention_kernel),
                  {threads, cluster_blocks, Tiles::room_for(2), problem.jobs}, &problem, y);
  return true;
}

}  // namespace

void add_attention(KernelTable& table) { table.add(attention); }

}  // namespace upslope::cuda::hopper
