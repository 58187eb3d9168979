// Attention's backward pass in bf16, for heads of 128 or 64, with a causal mask or none.

#include <limits>

#include "cuda/cudnn_layouts.h"
#include "cuda/hopper/attention_backward.cuh"
#include "cuda/hopper/attention_backward_transfers.cuh"
#include "cuda/hopper/launch.h"
#include "cuda/runtime.h"
#include "cuda/strided_rows.cuh"
#include "upslope/core/training_attributes.h"

namespace upslope::cuda::hopper {
namespace {

using namespace backward;
using Rows = StridedRows<__nv_bfloat16>;

template <int Dim>
__global__ void __launch_bounds__(threads_for(3), 1) backward_kernel(const __grid_constant__ Problem problem) {
  SharedTiles<Dim> shared;
  const int warpgroup = begin_warpgroups();
  if (warpgroup == 3) {
    give_up_registers<32>();
    const int warp = __shfl_sync(full_warp_mask, warp_in_block() % warpgroup_warps, 0);
    if (warp == 0 && lane() == 0) load_queries<Dim>(problem, shared.queries);
    if (warp == 1) move_keys(problem, shared);
  } else if (warpgroup == 2) {
    give_up_registers<64>();
    sum_query_gradients(problem, shared);
  } else {
    take_registers<208>();
    KeyGradients<Dim> gradients(problem, shared, warpgroup);
    for (auto task = Task<Dim>::first(problem); task.exists(problem); task = task.next(problem)) gradients.run(task);
  }
}

/// The kernels before and after take one tile of queries in each block.
struct QueryTile {
  int sample;
  int head;
  int query;

  template <int Dim>
  __device__ static QueryTile of(int index, int heads, int queries) {
    const int tiles = (queries + tile_queries(Dim) - 1) / tile_queries(Dim);
    return {index / tiles / heads, index / tiles % heads, index % tiles * tile_queries(Dim)};
  }
};

/// Writes the rows' terms, and clears the sums of dQ. It goes backwards, so that the first tasks find theirs in L2.
template <int Dim>
__global__ void __launch_bounds__(consumer_threads) prepare_kernel(Rows y, Rows dy, const float* log_sum_exp, int heads,
                                                                   int queries, float* row_terms, float4* dq_sums) {
  constexpr int lanes = Dim / vec8_size;
  constexpr int turns = tile_elements / vec8_size / consumer_threads;
  const auto index = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  const auto [sample, head, first] = QueryTile::of<Dim>(index, heads, queries);
  const auto row_of_turn = [](int turn) { return static_cast<int>((turn * consumer_threads) + threadIdx.x) / lanes; };
  Vec8Of<__nv_bfloat16> fetched[turns][2];
#pragma unroll
  for (int turn = 0; turn < turns; ++turn) {
    const int query = first + row_of_turn(turn);
    fetched[turn][0] = fetch_vec8(y.at(sample, query, head) + (threadIdx.x % lanes * vec8_size), query < queries);
    fetched[turn][1] = fetch_vec8(dy.at(sample, query, head) + (threadIdx.x % lanes * vec8_size), query < queries);
  }
#pragma unroll
  for (int i = 0; i < tile_elements / 4; i += consumer_threads)
    dq_sums[(int64_t{index} * (tile_elements / 4)) + i + threadIdx.x] = {};
  float* const terms = row_terms + (int64_t{index} * 2 * tile_queries(Dim));
  if (const int query = first + static_cast<int>(threadIdx.x); threadIdx.x < tile_queries(Dim)) {
    terms[threadIdx.x] = query < queries ? log_sum_exp[(((int64_t{sample} * heads) + head) * queries) + query] *
                                               std::numbers::log2e_v<float>
                                         : std::numeric_limits<float>::infinity();
  }
#pragma unroll
  for (int turn = 0; turn < turns; ++turn) {
    const Vec8 results = widened(fetched[turn][0]);
    const Vec8 gradients = widened(fetched[turn][1]);
    float product = 0;
#pragma unroll
    for (int i = 0; i < vec8_size; ++i) product = fmaf(results.at[i], gradients.at[i], product);
    product = group_sum(product, lanes);
    if (threadIdx.x % lanes == 0) terms[tile_queries(Dim) + row_of_turn(turn)] = product;
  }
}

/// Rounds the sums of dQ. A thread reads those of four accumulating threads, which are eight channels of two queries.
template <int Dim>
__global__ void __launch_bounds__(2 * consumer_threads)
    finish_kernel(const float4* dq_sums, float scale, int heads, int queries, Rows dq) {
  const auto index = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  const auto [sample, head, first] = QueryTile::of<Dim>(index, heads, queries);
  const auto vector = static_cast<int>(threadIdx.x % dq_vectors);
  const auto quad = static_cast<int>(threadIdx.x / dq_vectors);
  const float4* const from = dq_sums + (int64_t{index} * (tile_elements / 4)) +
                             (((quad / 8 * dq_vectors) + vector) * warp_threads) + (quad % 8 * 4);
  Vec8 rows[2];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float4 sums = from[i];
    rows[0].at[2 * i] = sums.x * scale;
    rows[0].at[(2 * i) + 1] = sums.y * scale;
    rows[1].at[2 * i] = sums.z * scale;
    rows[1].at[(2 * i) + 1] = sums.w * scale;
  }
  const int half = quad / 32 * box_dim;
  const int query = first + (Dim == box_dim ? half : 0) + (quad % 32 / 8 * 16) + (quad % 8);
  const int channel = (Dim == box_dim ? 0 : half) + (vector * vec8_size);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    if (query + (8 * row) < queries) store_vec8(dq.at(sample, query + (8 * row), head) + channel, rows[row]);
  }
}

struct Arguments {
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor y;
  Tensor dy;
  Tensor log_sum_exp;
  Tensor dq;
  Tensor dk;
  Tensor dv;
};

template <int Dim>
void launch(const Arguments& all, float scale, int64_t reach, int64_t group_jobs) {
  const auto& [q, k, v, y, dy, log_sum_exp, dq, dk, dv] = all;
  const auto [queries, heads] = std::pair(static_cast<int>(q.size(1)), static_cast<int>(q.size(2)));
  const int64_t query_tiles = divide_up(queries, tile_queries(Dim));
  const int64_t tiles = q.size(0) * heads * query_tiles;
  const Tensor row_terms({{tiles, 2, tile_queries(Dim)}, DType::f32}, q.device());
  const Tensor dq_sums({{tiles, tile_elements}, DType::f32}, q.device());
  auto* const sums = static_cast<float4*>(dq_sums.data());
  prepare_kernel<Dim><<<tiles, consumer_threads, 0, stream_of(q)>>>(Rows(y), Rows(dy), log_sum_exp.data<float>(), heads,
                                                                    queries, row_terms.data<float>(), sums);
  const auto boxes_of = [](const Tensor& x, int rows) {
    return make_tensor_map(x.transpose(1, 2), {1, 1, rows, box_dim});
  };
  const Problem problem{.q = boxes_of(q, tile_queries(Dim)),
                        .dy = boxes_of(dy, tile_queries(Dim)),
                        .k = boxes_of(k, tile_keys),
                        .v = boxes_of(v, tile_keys),
                        .dk = boxes_of(dk, tile_keys),
                        .dv = boxes_of(dv, tile_keys),
                        .row_terms = row_terms.data<float>(),
                        .dq_sums = sums,
                        .keys = static_cast<int>(k.size(1)),
                        .key_tiles = static_cast<int>(divide_up(k.size(1), tile_keys)),
                        .query_tiles = static_cast<int>(query_tiles),
                        .groups = static_cast<int>(k.size(2)),
                        .group_heads = static_cast<int>(heads / k.size(2)),
                        .reach = static_cast<int>(reach),
                        .group_jobs = static_cast<int>(group_jobs),
                        .jobs = static_cast<int>(k.size(0) * k.size(2) * group_jobs),
                        .scale = scale};
  launch_persistent(reinterpret_cast<const void*>(backward_kernel<Dim>),
                    {threads_for(3), 1, SharedTiles<Dim>::bytes, problem.jobs}, &problem, q);
  finish_kernel<Dim><<<tiles, 2 * consumer_threads, 0, stream_of(q)>>>(sums, scale, heads, queries, Rows(dq));
}

bool attention_backward(const op::AttentionBackward& op, const Tensor& dy, const Tensor& q, const Tensor& k,
                        const Tensor& v, const Tensor& bias, const Tensor& y, const Tensor& log_sum_exp,
                        const Tensor& dlog_sum_exp, const Tensor& dq, const Tensor& dk, const Tensor& dv,
                        const Tensor& dbias) {
  const op::Window& window = op.forward.window;
  const int64_t dim = q.size(3);
  if (bias || dlog_sum_exp || dbias || op.forward.dropout > 0 || window.before >= 0) return false;
  const auto suits = [&](const Tensor& x) {
    return x.dtype() == DType::bf16 && x.size(3) == dim && x.count() > 0 && x.count() / dim < INT32_MAX / 2 &&
           is_reachable(x);
  };
  if ((dim != 128 && dim != 64) || !std::ranges::all_of(std::array{q, k, v, y, dy, dq, dk, dv}, suits)) return false;
  const int64_t reach = window.after < 0 ? k.size(1) : std::min(window.diagonal + window.after, k.size(1));
  if (reach < 0) return false;

  // Under a causal mask the early keys have the most work, so where jobs are plenty, each takes a late tile too.
  const int64_t key_tiles = divide_up(k.size(1), tile_keys);
  const int64_t groups = k.size(0) * k.size(2);
  const bool is_paired = reach < k.size(1) - 1 && groups * key_tiles > multiprocessor_count();
  const int64_t group_jobs = is_paired ? divide_up(key_tiles, 2) : key_tiles;
  // cuDNN gives each head of a group its own blocks, and so fills the card where we cannot.
  const bool fills_card = 4 * groups * group_jobs >= 3 * round_up(groups * group_jobs, multiprocessor_count());
  if (!fills_card && q.size(2) > k.size(2) && q.size(1) > 2 * tile_keys) return false;
  const Arguments all{q, k, v, y, dy, packed(log_sum_exp, DType::f32), dq, dk, dv};
  (dim == 128 ? launch<128> : launch<64>)(all, op.forward.scale, reach, group_jobs);
  return true;
}

}  // namespace

void add_attention_backward(KernelTable& table) { table.add(attention_backward, KernelTable::Outputs::any_strides); }

}  // namespace upslope::cuda::hopper
