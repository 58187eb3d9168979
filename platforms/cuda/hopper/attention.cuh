#pragma once

// How both attention kernels share out their work.

#include "cuda/hopper/ring.cuh"
#include "cuda/strided_rows.cuh"
#include "upslope/core/lossy_attributes.h"

namespace upslope::cuda::hopper {

constexpr int tile_keys = 128;
constexpr int warp_queries = 16;
constexpr int cluster_blocks = 2;
constexpr int cluster_queries = cluster_blocks * computing_warps * warp_queries;
constexpr uint16_t whole_cluster = (1 << cluster_blocks) - 1;

/// A job is one band of cluster_queries in one head. Clusters take jobs in turn, so those that run together read the
/// same head.
struct Schedule {
  StridedRows<const __nv_bfloat16> q;
  StridedRows<__nv_bfloat16> y;
  const int32_t* kept;  // each job's tiles of keys, or null for all
  int tiles;            // of a job
  int queries;
  int heads;
  int bands;
  int jobs;

  /// `blocks` is contiguous, or absent.
  Schedule(const Tensor& from, int64_t keys, const Tensor& blocks, const Tensor& to)
      : q(from),
        y(to),
        kept(blocks.data<int32_t>()),
        tiles(static_cast<int>(blocks ? blocks.size(3) : divide_up(keys, tile_keys))),
        queries(static_cast<int>(from.size(1))),
        heads(static_cast<int>(from.size(2))),
        bands(static_cast<int>(divide_up(queries, cluster_queries))),
        jobs(static_cast<int>(from.size(0) * heads * bands)) {}

  __device__ int tile_of(int job, int turn) const {
    return kept != nullptr ? kept[(int64_t{job} * tiles) + turn] : turn;
  }
};

struct Job {
  int band;
  int head;
  int sample;

  __device__ Job(const Schedule& schedule, int index)
      : band(index % schedule.bands),
        head(index / schedule.bands % schedule.heads),
        sample(index / schedule.bands / schedule.heads) {}

  /// Of a computing thread's two rows. It may lie beyond the last.
  __device__ int query_of(int row) const {
    const unsigned warp = (blockIdx.x % cluster_blocks * computing_warps) + (threadIdx.x / warp_threads);
    return (band * cluster_queries) + static_cast<int>((warp * warp_queries) + (threadIdx.x % warp_threads / 4)) +
           (8 * row);
  }

  __device__ const __nv_bfloat16* query(const Schedule& schedule, int row) const {
    return schedule.q.at(sample, min(query_of(row), schedule.queries - 1), head);
  }

  /// Stores results / total, for one of the thread's rows.
  template <int Count>
  __device__ void write(const Schedule& schedule, int row, const float (&results)[Count], float total) const {
    if (query_of(row) >= schedule.queries) return;
    __nv_bfloat16* y = schedule.y.at(sample, query_of(row), head);
    const float inverse = 1 / total;
#pragma unroll
    for (int i = 2 * row; i < Count; i += 4) {
      *reinterpret_cast<uint32_t*>(y + column_of(i)) = to_pair(results[i] * inverse, results[i + 1] * inverse);
    }
  }
};

/// For aligned bf16 heads of 128.
void eight_bit_attention(float scale, const Schedule& schedule, const Tensor& k, const Tensor& v);

}  // namespace upslope::cuda::hopper
