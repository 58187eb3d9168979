// 8-bit products into bf16 or fp8, with their scales and the whole epilogue in one kernel.
//
// A block takes 128 tokens by 256 outputs, and the two blocks of a cluster share the weight's tiles. The copy engine
// shuffles the weight's rows so that each thread's sums come in runs of eight outputs, which it stores as they are.

#include "cuda/hopper/byte_products.cuh"
#include "cuda/hopper/launch.h"
#include "cuda/hopper/ring.cuh"
#include "cuda/quantized.cuh"
#include "cuda/runtime.h"
#include "cuda/strided_rows.cuh"
#include "upslope/core/copy.h"
#include "upslope/core/lossy_attributes.h"

namespace upslope::cuda::hopper {
namespace {

constexpr int cluster_blocks = 2;
constexpr int warpgroup_tokens = 64;
constexpr int block_tokens = 2 * warpgroup_tokens;
constexpr int tile_outputs = 256;
constexpr int quad_outputs = 4 * octet_size;  // the shuffle stays within so many rows
constexpr int tile_quads = tile_outputs / quad_outputs;
constexpr int tile_depth = 128;
constexpr uint32_t x_bytes = block_tokens * tile_depth;
constexpr uint32_t weight_bytes = tile_outputs * tile_depth;
using Tiles = Ring<4, x_bytes + weight_bytes, cluster_blocks>;

template <class Result>
struct Problem {
  CUtensorMap x;
  CUtensorMap weight;
  const float* x_scales;
  const float* weight_scales;
  Elements bias;
  const float* gates;
  StridedRows<const __nv_bfloat16> residual;
  const float* y_scales;
  StridedRows<Result> y;
  bool has_gelu;
  int tokens;
  int depth;
  int outputs;
  int sample_bands;  // of a cluster's tokens
  int bands;
  int jobs;
};

/// Jobs go across the outputs with a few bands at a time, so that those that run together share both factors in L2.
struct Job {
  int sample;
  int token;
  int output;

  template <class Result>
  __device__ Job(const Problem<Result>& problem, int index) {
    constexpr int group_bands = 8;
    const int group_jobs = problem.jobs / problem.bands * group_bands;
    const int first = index / group_jobs * group_bands;
    const int height = min(group_bands, problem.bands - first);
    const int band = first + (index % group_jobs % height);
    sample = band / problem.sample_bands;
    token =
        ((band % problem.sample_bands * cluster_blocks) + static_cast<int>(blockIdx.x % cluster_blocks)) * block_tokens;
    output = index % group_jobs / height * tile_outputs;
  }
};

/// What the epilogue needs of a tile's outputs.
struct alignas(vector_bytes) Columns {
  float scales[tile_outputs];
  float biases[tile_outputs];
  float gates[tile_outputs];
};

/// With the card's own tanh, which is within 2^-11.
__device__ float quick_gelu(float x) {
  float tanh = 0;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(x * (0.79788456F + (0.035677408F * x * x))));
  return fmaf(x / 2, tanh, x / 2);
}

using Fp8 = uint8_t;

__device__ uint4 rounded(const Octet& y, __nv_bfloat16 /*type*/, float /*inverse*/) {
  return with_bits<uint4>(narrowed<__nv_bfloat16>(y));
}

__device__ uint2 rounded(const Octet& y, Fp8 /*type*/, float inverse) {
  const auto pair = [&](int i) { return to_fp8_pair(y.at[i] * inverse, y.at[i + 1] * inverse); };
  return with_bits<uint2>(ushort4{pair(0), pair(2), pair(4), pair(6)});
}

template <DType Type>
__device__ void multiply(uint32_t (&sums)[128], int depth, int warpgroup, Tiles& tiles) {
  Tiles coming = tiles;
  for (int done = 0; done < depth; done += tile_depth) {
    const uint32_t tile = coming.await_tile();
    coming = coming.next();
    const uint64_t x = matrix_descriptor<tile_depth>(tile + (warpgroup * warpgroup_tokens * tile_depth));
    const uint64_t weight = matrix_descriptor<tile_depth>(tile + x_bytes);
    begin_products();
#pragma unroll
    for (uint32_t at = 0; at < tile_depth; at += step_bytes) {
      queue_wide_product<Type>(sums, advanced(x, at), advanced(weight, at), done > 0 || at > 0);
    }
    commit_products();
    await_products<1>();
    if (done > 0) tiles.release_tile();
  }
}

/// A thread's part of a job's epilogue. All that it reads is asked for first, and arrives under the products.
template <class Result>
class Epilogue {
 public:
  __device__ Epilogue(const Problem<Result>& problem, const Job& job)
      : problem_(problem),
        job_(job),
        first_token_(job.token +
                     static_cast<int>((threadIdx.x / warp_threads * 16) + (threadIdx.x % warp_threads / 4))),
        first_column_(static_cast<int>(threadIdx.x % 4) * octet_size),
        quads_((problem.outputs - job.output) / quad_outputs) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int output = min(job.output + own_column(i), problem.outputs - 1);
      own_columns_[i] = {problem.weight_scales[output], problem.bias.data != nullptr ? problem.bias.load(output) : 0,
                         problem.gates != nullptr ? problem.gates[(job.sample * problem.outputs) + output] : 1};
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int token = min(first_token_ + (8 * row), problem.tokens - 1);
      token_scales_[row] = problem.x_scales[(int64_t{job.sample} * problem.tokens) + token];
      if constexpr (is_fp8) y_scales_[row] = problem.y_scales[(int64_t{job.sample} * problem.tokens) + token];
      if (!has_residual()) continue;
      const __nv_bfloat16* from = problem.residual.at(job.sample, token) + job.output + first_column_;
#pragma unroll
      for (int quad = 0; quad < tile_quads; ++quad) {
        residuals_[row][quad] = *reinterpret_cast<const uint4*>(from + (min(quad, quads_ - 1) * quad_outputs));
      }
    }
  }

  __device__ bool has_residual() const { return !is_fp8 && problem_.residual.data != nullptr; }

  __device__ void share(Columns& columns, int warpgroup) const {
    sync_warpgroup(1 + warpgroup);  // the last job's readers
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      columns.scales[own_column(i)] = own_columns_[i].x;
      columns.biases[own_column(i)] = own_columns_[i].y;
      columns.gates[own_column(i)] = own_columns_[i].z;
    }
    sync_warpgroup(1 + warpgroup);
  }

  /// Stores change(x, gate, residual). With no branch inside it, the steps of this loop overlap.
  template <DType Type, class Change>
  __device__ void write(const uint32_t (&sums)[128], const Columns& columns, Change change) const {
    const float inverses[2] = {inverse_of(y_scales_[0]), inverse_of(y_scales_[1])};
#pragma unroll
    for (int quad = 0; quad < tile_quads; ++quad) {
      const int column = (quad * quad_outputs) + first_column_;
      const Octet scales = load_octet(columns.scales + column);
      const Octet biases = load_octet(columns.biases + column);
      const Octet gates = load_octet(columns.gates + column);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const uint4 residual = residuals_[row][quad];
        const Octet added = load_octet(reinterpret_cast<const __nv_bfloat16*>(&residual));
        Octet y;
#pragma unroll
        for (int i = 0; i < octet_size; ++i) {
          const uint32_t bits = sums[(16 * quad) + (i / 2 * 4) + (2 * row) + (i % 2)];
          const float sum = Type == DType::i8 ? static_cast<float>(static_cast<int32_t>(bits)) : __uint_as_float(bits);
          y.at[i] = change(fmaf(sum * token_scales_[row], scales.at[i], biases.at[i]), gates.at[i], added.at[i]);
        }
        const int token = first_token_ + (8 * row);
        store_if(token < problem_.tokens && quad < quads_, problem_.y.at(job_.sample, token) + job_.output + column,
                 rounded(y, Result{}, inverses[row]));
      }
    }
  }

 private:
  static constexpr bool is_fp8 = std::is_same_v<Result, Fp8>;

  __device__ static int own_column(int i) {
    return (i * warpgroup_threads) + static_cast<int>(threadIdx.x % warpgroup_threads);
  }

  const Problem<Result>& problem_;
  Job job_;
  int first_token_;
  int first_column_;
  int quads_;
  float3 own_columns_[2];
  float token_scales_[2];
  float y_scales_[2] = {};
  uint4 residuals_[2][tile_quads] = {};
};

template <DType Type, class Result>
__device__ void compute(const Problem<Result>& problem, const Job& job, int warpgroup, Tiles& tiles, Columns& columns) {
  const Epilogue<Result> epilogue(problem, job);
  uint32_t sums[128];
  multiply<Type>(sums, problem.depth, warpgroup, tiles);
  epilogue.share(columns, warpgroup);
  await_products<0>();
  pin(sums);
  tiles.release_tile();
  if (epilogue.has_residual()) {
    epilogue.template write<Type>(sums, columns, [](float x, float gate, float added) { return fmaf(x, gate, added); });
  } else if (problem.has_gelu) {
    epilogue.template write<Type>(sums, columns,
                                  [](float x, float /*gate*/, float /*added*/) { return quick_gelu(x); });
  } else {
    epilogue.template write<Type>(sums, columns, [](float x, float /*gate*/, float /*added*/) { return x; });
  }
}

template <DType Type, class Result>
__global__ void __launch_bounds__(threads_for(2), 1) linear_kernel(const __grid_constant__ Problem<Result> problem) {
  __shared__ Columns columns[2];
  Tiles tiles(0);
  // Each block fetches half of the weight's tile, for both.
  const auto load = [&](int index) {
    const Job job(problem, index);
    const int half = static_cast<int>(blockIdx.x % cluster_blocks);
    const int quad = (job.output / quad_outputs) + (half * tile_quads / 2);
    for (int done = 0; done < problem.depth; done += tile_depth) {
      tiles.load(x_bytes + weight_bytes, [&](uint32_t tile, Barrier arrived) {
        copy_box(tile, problem.x, {done, job.token, job.sample, 0}, arrived);
        broadcast_slab(tile + x_bytes + (half * weight_bytes / 2), problem.weight, done, quad, arrived,
                       (1 << cluster_blocks) - 1);
      });
    }
  };
  specialise([&] { for_each_job<cluster_blocks>(problem.jobs, load); },
             [&](int warpgroup) {
               for_each_job<cluster_blocks>(problem.jobs, [&](int index) {
                 compute<Type>(problem, Job(problem, index), warpgroup, tiles, columns[warpgroup]);
               });
             });
}

bool quantized_linear(const op::QuantizedLinear& op, const Tensor& x, const Tensor& x_scales, const Tensor& weight,
                      const Tensor& weight_scales, const Tensor& bias, const Tensor& gate, const Tensor& residual,
                      const Tensor& y_scales, const Tensor& y) {
  const bool has_gelu = op.activation == Activation::gelu_tanh && !residual;
  if ((y.dtype() != DType::bf16 && y.dtype() != DType::fp8) || y.size(2) % quad_outputs != 0) return false;
  if (op.activation != Activation::none && !has_gelu) return false;
  if (!has_aligned_rows(x) || !has_aligned_rows(weight) || !has_aligned_rows(residual) || !has_aligned_rows(y))
    return false;

  const Tensor row_scales = contiguous(x_scales);
  const Tensor column_scales = contiguous(weight_scales);
  const Tensor offsets = contiguous(bias);
  const Tensor gates = contiguous(gate);
  const Tensor result_scales = contiguous(y_scales);
  const auto sample_bands = static_cast<int>(divide_up(x.size(1), int64_t{cluster_blocks} * block_tokens));
  const auto bands = static_cast<int>(sample_bands * x.size(0));
  // Of 32 columns of sums, thread t of four holds 8 j + 2 t + e. Those get the weight's rows 8 t + 2 j + e.
  const Tensor shuffled = weight.unflatten(0, {-1, 4, 4, 2}).transpose(1, 2);
  const auto launch = [&]<class Result>(void (*kernel)(Problem<Result>)) {
    const Problem<Result> problem{.x = boxes_of(x.unsqueeze(0), {1, 1, block_tokens, tile_depth}),
                                  .weight = boxes_of(shuffled, {tile_quads / 2, 4, 4, 2, tile_depth}),
                                  .x_scales = row_scales.data<float>(),
                                  .weight_scales = column_scales.data<float>(),
                                  .bias = Elements(offsets),
                                  .gates = gates.data<float>(),
                                  .residual = StridedRows<const __nv_bfloat16>(residual),
                                  .y_scales = result_scales.data<float>(),
                                  .y = StridedRows<Result>(y),
                                  .has_gelu = has_gelu,
                                  .tokens = static_cast<int>(x.size(1)),
                                  .depth = static_cast<int>(x.size(2)),
                                  .outputs = static_cast<int>(y.size(2)),
                                  .sample_bands = sample_bands,
                                  .bands = bands,
                                  .jobs = static_cast<int>(bands * divide_up(y.size(2), tile_outputs))};
    launch_resident(reinterpret_cast<const void*>(kernel),
                    {threads_for(2), cluster_blocks, Tiles::room_for(1), problem.jobs}, &problem, y);
  };
  if (y.dtype() == DType::fp8) {
    launch(linear_kernel<DType::fp8, Fp8>);
  } else {
    launch(x.dtype() == DType::i8 ? linear_kernel<DType::i8, __nv_bfloat16> : linear_kernel<DType::fp8, __nv_bfloat16>);
  }
  return true;
}

}  // namespace

void add_quantized_linear(KernelTable& table) { table.add(quantized_linear, KernelTable::Outputs::any_strides); }

}  // namespace upslope::cuda::hopper
