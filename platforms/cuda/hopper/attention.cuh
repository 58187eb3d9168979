#pragma once

// The tile scheduling, query loads and output stores that both attention kernels share.

#include <numbers>

#include "cuda/attention_ranges.cuh"
#include "cuda/hopper/launch.h"
#include "cuda/hopper/pipeline.cuh"
#include "upslope/core/lossy_attributes.h"

namespace upslope::cuda::hopper {

constexpr int tile_keys = 128;
constexpr int warp_queries = 16;
constexpr int cluster_blocks = 2;
constexpr int box_dim = 64;  // the widest that a swizzled row can be
constexpr uint32_t row_bytes = box_dim * sizeof(__nv_bfloat16);

/// With heads of 64 the softmax takes longer than the GEMMs, so a third warpgroup keeps the tensor cores busy.
constexpr int warpgroups_for(int64_t dim) { return dim == box_dim ? 3 : 2; }
constexpr int block_queries(int64_t dim) { return warpgroups_for(dim) * warpgroup_warps * warp_queries; }
constexpr int cluster_queries(int64_t dim) { return cluster_blocks * block_queries(dim); }

/// The shared memory for a block's queries, or for its results.
constexpr uint32_t band_bytes(int dim) { return block_queries(dim) * dim / box_dim * row_bytes; }

/// A job is cluster_queries queries of one head. Clusters take jobs round-robin, so concurrent ones read the same head.
///
/// The queries after a head's last whole job may fit one block, as a short text's do. Those tails come last, and a job
/// takes the tails of two heads.
struct Schedule {
  CUtensorMap q;
  CUtensorMap y;
  const int32_t* kept;  // each job's tiles of keys, or null for all
  int tiles;            // The number of key tiles per job.
  int queries;
  int heads;
  int all_heads;  // This counts the heads of all samples.
  bool has_tails;
  int bands;
  int jobs;
  ResultScales scales;

  /// `blocks` is contiguous, or absent.
  Schedule(const Tensor& from, int64_t keys, const Tensor& blocks, const Tensor& to,
           const ResultScales& of_results = {})
      : q(make_tensor_map(from.transpose(1, 2), {1, 1, block_queries(from.size(3)), box_dim})),
        y(make_tensor_map(to.transpose(1, 2), {1, 1, warp_queries, to.dtype() == DType::fp8 ? to.size(3) : box_dim})),
        kept(blocks.data<int32_t>()),
        tiles(static_cast<int>(blocks ? blocks.size(3) : divide_up(keys, tile_keys))),
        queries(static_cast<int>(from.size(1))),
        heads(static_cast<int>(from.size(2))),
        all_heads(static_cast<int>(from.size(0) * heads)),
        has_tails(!blocks && divide_up(queries, block_queries(from.size(3))) % cluster_blocks == 1),
        bands(static_cast<int>(divide_up(queries, cluster_queries(from.size(3)))) - (has_tails ? 1 : 0)),
        jobs((all_heads * bands) + (has_tails ? (all_heads + 1) / 2 : 0)),
        scales(of_results) {}

  bool is_in_fp8() const { return scales.chosen != nullptr; }

  __device__ int tile_of(int job, int turn) const {
    return kept != nullptr ? kept[(int64_t{job} * tiles) + turn] : turn;
  }
};

/// Where a channel of a row lies, in boxes of `Rows` that follow each other.
template <int Rows>
__device__ uint32_t swizzled(int row, int channel) {
  return (((channel / box_dim * Rows) + row) * row_bytes) + ((channel % box_dim * 2) ^ (row % 8 * 16));
}

/// Channels of one of the thread's two queries, from the tile that Job::load_queries filled.
template <int Dim, class T>
__device__ T query_channels(uint32_t tile, int row, int channel) {
  return shared_at<T>(tile +
                      swizzled<block_queries(Dim)>((warp_in_block() * warp_queries) + row_in_warp(row), channel));
}

/// One block's half of a job. TMA prefetches its queries and stores its outputs asynchronously, because all blocks
/// change jobs at once and would otherwise stall on memory.
template <int Dim>
struct Job {
  int query;
  int head;
  int sample;
  bool is_tail;

  __device__ Job(const Schedule& schedule, int index) : is_tail(index >= schedule.all_heads * schedule.bands) {
    const auto block = static_cast<int>(blockIdx.x % cluster_blocks);
    const int tail = (cluster_blocks * (index - (schedule.all_heads * schedule.bands))) + block;
    const int of_all = is_tail ? min(tail, schedule.all_heads - 1) : index / schedule.bands;
    query = is_tail ? schedule.bands * cluster_queries(Dim)
                    : (index % schedule.bands * cluster_queries(Dim)) + (block * block_queries(Dim));
    head = of_all % schedule.heads;
    sample = of_all / schedule.heads;
  }

  /// Works a job out again after its main loop, which has no registers to keep it in.
  __device__ static Job again(const Schedule& schedule, int index) {
    asm volatile("" : "+r"(index));
    return {schedule, index};
  }

  /// Loads the queries into the pipeline's next stage.
  template <class Tiles>
  __device__ void load_queries(const Schedule& schedule, Tiles& tiles) const {
    tiles.load(band_bytes(Dim), [&](uint32_t tile, Barrier arrived) {
      for (int channel = 0; channel < Dim; channel += box_dim) {
        tma_load(tile + swizzled<block_queries(Dim)>(0, channel), schedule.q, {channel, query, head, sample}, arrived);
      }
    });
  }

  /// Returns the query index of one of the thread's two rows.
  __device__ int query_of(int row) const { return query + (warp_in_block() * warp_queries) + row_in_warp(row); }

  /// The scales of the thread's two results.
  template <bool InFp8>
  __device__ float2 choose_scales(const Schedule& schedule) const {
    if constexpr (!InFp8) return {1, 1};
    const auto choose = [&](int row) {
      return schedule.scales.choose((int64_t{sample} * schedule.queries) + min(query_of(row), schedule.queries - 1),
                                    head);
    };
    return {choose(0), choose(1)};
  }

  /// Stores results / totals / scales, staged through `band`, which is band_bytes of shared memory.
  template <bool InFp8>
  __device__ void write(const Schedule& schedule, const float (&results)[Dim / 2], const float (&totals)[2],
                        float2 scales, uint32_t band) const {
    const uint32_t own = band + (warp_in_block() * (Dim / box_dim * warp_queries * row_bytes));
    const float inverses[2] = {__frcp_rn(totals[0] * scales.x), __frcp_rn(totals[1] * scales.y)};
    tma_store_wait();
    __syncwarp();
    // Worked out once for all jobs, fp8's addresses would fill the main loop's registers, and serialise its wgmmas.
    int first_row = row_in_warp(0);
    if constexpr (InFp8) asm volatile("" : "+r"(first_row));
#pragma unroll
    for (int i = 0; i < Dim / 2; i += 2) {
      const int row = first_row + (8 * row_of(i));
      const float low = results[i] * inverses[row_of(i)];
      const float high = results[i + 1] * inverses[row_of(i)];
      if constexpr (InFp8) {  // One TMA box covers the whole head.
        shared_at<uint16_t>(own + (row * Dim) + (column_of(i) ^ (row * Dim / 128 % (Dim / 16) * 16))) =
            to_fp8_pair(low, high);
      } else {
        shared_at<uint32_t>(own + swizzled<warp_queries>(row, column_of(i))) = to_pair(low, high);
      }
    }
    fence_async_proxy();
    __syncwarp();
    if (threadIdx.x % warp_threads != 0) return;
    for (int channel = 0; channel < Dim; channel += InFp8 ? Dim : box_dim) {
      tma_store(own + swizzled<warp_queries>(0, channel), schedule.y,
                {channel, query + (warp_in_block() * warp_queries), head, sample});
    }
  }

  /// Stores each row's log-sum-exp, which is in_octaves(row) to base 2, unless `to` is null.
  template <class InOctaves>
  __device__ void write_log_sum_exp(const Schedule& schedule, float* to, InOctaves in_octaves) const {
    if (to == nullptr || threadIdx.x % 4 != 0) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int own = query_of(row);
      if (own >= schedule.queries) continue;
      to[(((int64_t{sample} * schedule.heads) + head) * schedule.queries) + own] =
          in_octaves(row) * std::numbers::ln2_v<float>;
    }
  }
};

/// The heads must be aligned, bf16, and 128 wide. The optional `log_sum_exp` is that of the keys less their `centre`.
void eight_bit_attention(float scale, const Schedule& schedule, const Tensor& k, const Tensor& v, const Tensor& centre,
                         const Tensor& log_sum_exp);

}  // namespace upslope::cuda::hopper
