#pragma once

// FlashAttention-2's loop, for products in any type.
//
// A warp owns one or two bands of 16 queries. The warps of a block share tiles of keys and values, which are copied to
// shared memory ahead of their turn. In sparse attention the tiles of the kept blocks come first, and then the tiles of
// all means, in which those of the kept blocks are masked.

#include <bit>
#include <limits>
#include <numbers>

#include "cuda/ampere/attention.cuh"
#include "cuda/ampere/instructions.cuh"
#include "cuda/runtime.h"
#include "cuda/strided_rows.cuh"

namespace upslope::cuda::ampere {

constexpr int tile_keys = 64;
constexpr int band_queries = 16;
constexpr int tile_scores = band_queries * tile_keys / warp_threads;  // A thread has this many for each band.

constexpr int block_tiles = sparse_blocks.keys / tile_keys;
constexpr int pooled_keys = sparse_blocks.pooled_keys();
constexpr int block_means = sparse_blocks.keys / pooled_keys;
constexpr int tile_blocks = tile_keys / block_means;  // A tile of means stands in for this many blocks.
constexpr int sparse_queries = sparse_blocks.queries;

/// The most shared memory that sm_86, sm_89 and sm_120 give a block.
constexpr size_t most_shared_bytes = size_t{99} << 10;

inline int tiles_of(int64_t keys) { return static_cast<int>(divide_up(keys, tile_keys)); }

/// The grid is [blocks of queries, heads, batch].
struct Problem {
  StridedRows<const uint16_t> q;
  StridedRows<uint8_t> y;  // Its elements are fp8 if there are scales, and else like q's.
  StridedRows<const __nv_bfloat16> partial;
  const float* log_sum_exp;
  const int32_t* kept;
  ResultScales scales;
  DType dtype;
  float scale;  // The softmax scale times log2(e).
  int queries;
  int query_blocks;
  int kept_blocks;
  int key_blocks;
  int keys_seen;  // This counts no means.
  int key_turns;
  int turns;

  explicit Problem(const Arguments& arguments)
      : q(arguments.q),
        y(arguments.y),
        partial(arguments.partial),
        log_sum_exp(arguments.log_sum_exp.data<float>()),
        kept(arguments.kept.data<int32_t>()),
        scales(arguments.scales),
        dtype(arguments.q.dtype()),
        scale(arguments.scale * std::numbers::log2e_v<float>),
        queries(static_cast<int>(arguments.q.size(1))),
        query_blocks(static_cast<int>(divide_up(queries, sparse_queries))),
        kept_blocks(static_cast<int>(arguments.kept ? arguments.kept.size(3) : 0)),
        key_blocks(static_cast<int>(divide_up(arguments.k.size(1), sparse_blocks.keys))),
        keys_seen(
            static_cast<int>(arguments.kept ? sparse_blocks.keys_seen(queries, kept_blocks) : arguments.k.size(1))),
        key_turns(arguments.partial ? 0 : tiles_of(keys_seen)),
        turns(key_turns + (arguments.kept ? tiles_of(arguments.key_means.size(2)) : 0)) {}

  /// Counts the heads of all samples.
  __device__ static unsigned head() { return (blockIdx.z * gridDim.y) + blockIdx.y; }

  /// The last query stands in for those beyond it.
  __device__ int existing(int query) const { return min(query, queries - 1); }

  /// Loads eight channels of a query, without converting them.
  __device__ uint4 fetch_query(int query, int vec8) const {
    return reinterpret_cast<const uint4*>(q.at(blockIdx.z, existing(query), blockIdx.y))[vec8];
  }
};

/// The tiles that a block of queries attends to, one in each turn. Tiles of means are numbered from -1 downwards.
class Turns {
 public:
  __device__ Turns(const Problem& problem, unsigned query)
      : problem_(problem),
        first_(((Problem::head() * problem.query_blocks) + (query / sparse_queries)) * problem.kept_blocks) {}

  __device__ int tile(int turn) const {
    const auto place = static_cast<unsigned>(turn);
    if (turn >= problem_.key_turns) return ~(turn - problem_.key_turns);
    if (problem_.kept == nullptr) return turn;
    return (problem_.kept[first_ + (place / block_tiles)] * block_tiles) + static_cast<int>(place % block_tiles);
  }

  /// Returns a bit for each block in a tile of means, which is set if the block exists and is not kept.
  __device__ uint32_t skipped_blocks(int turn) const {
    const int first = (turn - problem_.key_turns) * tile_blocks;
    uint32_t kept = 0;
#pragma unroll 1
    for (int i = lane(); i < problem_.kept_blocks; i += warp_threads) {
      if (const auto place = static_cast<uint32_t>(problem_.kept[first_ + i] - first); place < tile_blocks)
        kept |= 1U << place;
    }
    return ~__reduce_or_sync(full_warp_mask, kept) & ((1U << min(problem_.key_blocks - first, tile_blocks)) - 1);
  }

 private:
  const Problem& problem_;
  unsigned first_;
};

/// Gives no weight to the keys for which is_seen(column) is false.
template <int Bands, class IsSeen>
__device__ void mask(float (&scores)[Bands][tile_scores], IsSeen is_seen) {
#pragma unroll
  for (int i = 0; i < Bands * tile_scores; ++i) {
    if (!is_seen(column_of(i / Bands))) scores[i % Bands][i / Bands] = -std::numeric_limits<float>::infinity();
  }
}

/// Returns the highest score in one of the thread's two rows.
__device__ inline float top_of(const float (&scores)[tile_scores], int row) {
  float top = fmaxf(scores[2 * row], scores[(2 * row) + 1]);
#pragma unroll
  for (int i = 4 + (2 * row); i < tile_scores; i += 4) top = fmaxf(top, fmaxf(scores[i], scores[i + 1]));
  return group_max(top, 4);
}

/// The online softmax of a thread's two rows in each band. Its sums are in units of 2^reference.
template <int Dim, int Bands>
struct Softmax {
  /// A reference moves only once a tile is this many octaves above it, so most tiles need no rescaling.
  static constexpr float headroom = 8;

  float references[Bands][2];
  float totals[Bands][2] = {};  // These cover only the thread's columns.
  float results[Bands][Dim / 2] = {};

  __device__ Softmax() {
#pragma unroll
    for (auto& pair : references) pair[0] = pair[1] = std::numeric_limits<float>::lowest();
  }

  /// Makes room for weights near 2^level.
  __device__ void raise_to(const float (&levels)[Bands][2]) {
    float rise = 0;
#pragma unroll
    for (int i = 0; i < 2 * Bands; ++i) rise = fmaxf(rise, levels[i / 2][i % 2] - references[i / 2][i % 2]);
    if (__any_sync(full_warp_mask, rise > headroom ? 1 : 0) == 0) return;
#pragma unroll
    for (int band = 0; band < Bands; ++band) {
      float decays[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float raised = fmaxf(references[band][row], levels[band][row]);
        decays[row] = fast_exp2(references[band][row] - raised);
        references[band][row] = raised;
        totals[band][row] *= decays[row];
      }
#pragma unroll
      for (int i = 0; i < Dim / 2; ++i) results[band][i] *= decays[row_of(i)];
    }
  }
};

/// A band's results pass through shared memory, so that each thread can store eight adjacent channels.
template <int Dim>
class BandWriter {
 public:
  __device__ void write(const Problem& problem, int first, const float (&results)[Dim / 2], const float (&totals)[2],
                        const float (&references)[2]) {
    Vec8Of<__nv_bfloat16> partial[thread_vec8s];
#pragma unroll
    for (int i = 0; i < thread_vec8s; ++i) {
      partial[i] =
          fetch_vec8(problem.partial.at(blockIdx.z, problem.existing(first + row_at(i)), blockIdx.y) + channel(),
                     problem.log_sum_exp != nullptr);
    }
    __syncwarp();  // Wait for the previous band's readers.
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int query = problem.existing(first + row_in_warp(row));
      const float2 shares = shares_of(problem, query, group_sum(totals[row], 4), references[row]);
      float* staged = rows_[row_in_warp(row)];
#pragma unroll
      for (int i = 2 * row; i < Dim / 2; i += 4) {
        *reinterpret_cast<float2*>(staged + column_of(i)) = {results[i] * shares.x, results[i + 1] * shares.x};
      }
      if (lane() % 4 == 0) staged[Dim] = shares.y;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < thread_vec8s; ++i) {
      Vec8 values = load_vec8(rows_[row_at(i)] + channel());
      const Vec8 others = widened(partial[i]);
#pragma unroll
      for (int d = 0; d < vec8_size; ++d) values.at[d] = fmaf(others.at[d], rows_[row_at(i)][Dim], values.at[d]);
      if (first + row_at(i) < problem.queries) store(problem, first + row_at(i), values);
    }
  }

 private:
  static constexpr int row_vec8s = Dim / vec8_size;
  static constexpr int thread_vec8s = band_queries * row_vec8s / warp_threads;

  __device__ static int row_at(int i) { return ((i * warp_threads) + lane()) / row_vec8s; }
  __device__ static int channel() { return lane() % row_vec8s * vec8_size; }

  /// Returns the factors of this kernel's results and of the partial ones.
  __device__ static float2 shares_of(const Problem& problem, int query, float total, float reference) {
    float2 shares{1, 0};
    if (problem.log_sum_exp != nullptr) {
      const float level =
          problem.log_sum_exp[(int64_t{Problem::head()} * problem.queries) + query] * std::numbers::log2e_v<float>;
      const float top = fmaxf(level, reference);
      shares = {fast_exp2(reference - top), fast_exp2(level - top)};
    }
    float divisor = fmaf(total, shares.x, shares.y);
    if (problem.scales.chosen != nullptr) {
      divisor *= problem.scales.choose((int64_t{blockIdx.z} * problem.queries) + query, static_cast<int>(blockIdx.y));
    }
    const float inverse = __frcp_rn(divisor);
    return {shares.x * inverse, shares.y * inverse};
  }

  __device__ static void store(const Problem& problem, int query, const Vec8& values) {
    const int64_t at = problem.y.offset(blockIdx.z, query, blockIdx.y) + channel();
    if (problem.scales.chosen != nullptr) {
      // The quantiser leaves a NaN to the scale, which covers those of v. One in q or k spoils the whole row.
      constexpr uint32_t nans = 0x7f7f7f7f;
      const Quantizer<DType::fp8> unscaled(op::largest_of(DType::fp8), 1);
      *reinterpret_cast<uint2*>(problem.y.data + at) = isnan(values.at[0]) ? uint2{nans, nans} : unscaled.words(values);
    } else if (problem.dtype == DType::bf16) {
      store_vec8(reinterpret_cast<__nv_bfloat16*>(problem.y.data) + at, values);
    } else {
      store_vec8(reinterpret_cast<__half*>(problem.y.data) + at, values);
    }
  }

  // The padding avoids bank conflicts, and its first number is the factor of the row's partial result.
  alignas(16) float rows_[band_queries][Dim + vec8_size];
};

template <class Products>
union SharedMemory {
  struct {
    typename Products::Tile tiles[Products::stages];
    typename Products::SharedQueries queries[Products::warps];
  } loop;
  BandWriter<Products::dim> writers[Products::warps];
};

/// `Products` holds a warp's queries. It copies a Tile from its Source, computes the tile's scores, and adds the
/// weighted values to a Softmax, as if each key were there 2^bias times.
template <class Products>
__global__ void __launch_bounds__(Products::warps* warp_threads, Products::resident_blocks)
    flash_attention_kernel(const __grid_constant__ Problem problem,
                           const __grid_constant__ typename Products::Source source) {
  constexpr int bands = Products::bands;
  constexpr int stages = Products::stages;
  extern __shared__ uint4 shared_words[];  // NOLINT(readability-redundant-declaration)
  auto& shared = *reinterpret_cast<SharedMemory<Products>*>(shared_words);
  const int block_query = static_cast<int>(blockIdx.x) * Products::warps * bands * band_queries;
  const int warp_query = block_query + (warp_in_block() * bands * band_queries);

  const Turns turns(problem, block_query);
  const auto copy_tile = [&](int turn) {
    if (turn < problem.turns)
      Products::copy(source, turns.tile(turn), shared.loop.tiles[static_cast<unsigned>(turn) % stages]);
    commit_copies();
  };
  for (int turn = 0; turn < stages - 1; ++turn) copy_tile(turn);
  const Products products(problem, warp_query, shared.loop.queries[warp_in_block()]);
  Softmax<Products::dim, bands> softmax;

  for (int turn = 0; turn < problem.turns; ++turn) {
    wait_for_copies<stages - 2>();
    __syncthreads();  // This tile has arrived, and the one before has no more readers.
    copy_tile(turn + stages - 1);
    const bool has_means = turn >= problem.key_turns;
    const uint32_t skipped = has_means ? turns.skipped_blocks(turn) : 0;
    if (has_means && skipped == 0) continue;

    const auto& tile = shared.loop.tiles[static_cast<unsigned>(turn) % stages];
    const float key_scale = Products::key_scale(source, turns.tile(turn));
    float scores[bands][tile_scores];
    products.score(tile, scores);
    if (has_means) {
      mask(scores, [&](int column) { return ((skipped >> (column / block_means)) & 1) != 0; });
    } else if (const int keys = problem.keys_seen - (turn * tile_keys); keys < tile_keys) {
      mask(scores, [&](int column) { return column < keys; });
    }
    constexpr float bias_of_means = std::countr_zero(unsigned{pooled_keys});
    products.add_values(tile, scores, problem.scale * key_scale, has_means ? bias_of_means : 0, softmax);
  }

  __syncthreads();  // The writers take the tiles' place.
#pragma unroll
  for (int band = 0; band < bands; ++band) {
    shared.writers[warp_in_block()].write(problem, warp_query + (band * band_queries), softmax.results[band],
                                          softmax.totals[band], softmax.references[band]);
  }
}

template <class Products>
void launch_flash_attention(const Arguments& arguments, const typename Products::Source& source) {
  constexpr int block_queries = Products::warps * Products::bands * band_queries;
  constexpr size_t shared_bytes = sizeof(SharedMemory<Products>);
  static_assert(sparse_queries % block_queries == 0 && shared_bytes <= most_shared_bytes);
  const Tensor& q = arguments.q;
  cudaStream_t stream = stream_of(q);
  const auto kernel = flash_attention_kernel<Products>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes), "sizing a kernel");
  const dim3 grid(divide_up(q.size(1), block_queries), q.size(2), q.size(0));
  kernel<<<grid, Products::warps * warp_threads, shared_bytes, stream>>>(Problem(arguments), source);
}

}  // namespace upslope::cuda::ampere
