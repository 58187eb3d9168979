// 8-bit GEMMs with bf16 or fp8 output, fused with dequantisation and the whole epilogue.

#include "cuda/hopper/byte_linear.cuh"
#include "cuda/hopper/gelu.cuh"
#include "cuda/quantized.cuh"
#include "cuda/runtime.h"
#include "cuda/strided_rows.cuh"
#include "upslope/core/copy.h"
#include "upslope/core/lossy_attributes.h"

namespace upslope::cuda::hopper {
namespace {

using namespace byte_linear;

template <class Result>
struct Problem {
  Factors factors;
  const float* x_scales;
  const float* weight_scales;
  Elements bias;
  const float* gates;
  StridedRows<const __nv_bfloat16> residual;
  const float* y_scales;
  StridedRows<Result> y;
  bool has_gelu;
  int tokens;
  int outputs;
};

/// What the epilogue needs of a tile's outputs.
struct alignas(vector_bytes) Columns {
  float scales[tile_outputs];
  float biases[tile_outputs];
  float gates[tile_outputs];
};

using Fp8 = uint8_t;

__device__ uint4 rounded(const Vec8& y, __nv_bfloat16 /*type*/, float /*inverse*/) {
  return device_bit_cast<uint4>(narrowed<__nv_bfloat16>(y));
}

__device__ uint2 rounded(const Vec8& y, Fp8 /*type*/, float inverse) {
  const auto pair = [&](int i) { return to_fp8_pair(y.at[i] * inverse, y.at[i + 1] * inverse); };
  return device_bit_cast<uint2>(ushort4{pair(0), pair(2), pair(4), pair(6)});
}

template <DType Type>
__device__ float sum_of(uint32_t bits) {
  return Type == DType::i8 ? static_cast<float>(static_cast<int32_t>(bits)) : __uint_as_float(bits);
}

template <DType Type>
__device__ void multiply(uint32_t (&sums)[128], int depth, int warpgroup, Tiles& tiles) {
  Tiles coming = tiles;
  for (int done = 0; done < depth; done += tile_depth) {
    const uint32_t tile = coming.consumer_wait();
    coming = coming.next();
    const uint64_t x = matrix_descriptor<tile_depth>(tile + (warpgroup * warpgroup_tokens * tile_depth));
    const uint64_t weight = matrix_descriptor<tile_depth>(tile + x_bytes);
    wgmma_fence();
#pragma unroll
    for (uint32_t at = 0; at < tile_depth; at += step_bytes) {
      wgmma_n256<Type>(sums, advanced(x, at), advanced(weight, at), done > 0 || at > 0);
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (done > 0) tiles.consumer_release();
  }
}

/// A thread's part of a tile's epilogue. The constructor issues all loads, whose latency the mainloop hides.
template <class Result>
class Epilogue {
 public:
  __device__ Epilogue(const Problem<Result>& problem, const Job& job)
      : problem_(problem),
        job_(job),
        first_token_(job.first_token()),
        first_column_(Job::first_column()),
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
    sync_warpgroup(1 + warpgroup);  // Wait for the previous job's readers.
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
      const Vec8 scales = load_vec8(columns.scales + column);
      const Vec8 biases = load_vec8(columns.biases + column);
      const Vec8 gates = load_vec8(columns.gates + column);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const uint4 residual = residuals_[row][quad];
        const Vec8 added = load_vec8(reinterpret_cast<const __nv_bfloat16*>(&residual));
        Vec8 y;
#pragma unroll
        for (int i = 0; i < vec8_size; ++i) {
          const float sum = sum_of<Type>(sums[place_of(quad, row, i)]);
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
  multiply<Type>(sums, problem.factors.depth, warpgroup, tiles);
  epilogue.share(columns, warpgroup);
  wgmma_wait<0>();
  fence_operand(sums);
  tiles.consumer_release();
  if (epilogue.has_residual()) {
    epilogue.template write<Type>(sums, columns, [](float x, float gate, float added) { return fmaf(x, gate, added); });
  } else if (problem.has_gelu) {
    epilogue.template write<Type>(sums, columns,
                                  [](float x, float /*gate*/, float /*added*/) { return fast_gelu_tanh(x); });
  } else {
    epilogue.template write<Type>(sums, columns, [](float x, float /*gate*/, float /*added*/) { return x; });
  }
}

template <DType Type, class Result>
__global__ void __launch_bounds__(threads_for(2), 1) linear_kernel(const __grid_constant__ Problem<Result> problem) {
  __shared__ Columns columns[2];
  for_each_product(problem.factors, [&](const Job& job, int warpgroup, Tiles& tiles) {
    compute<Type>(problem, job, warpgroup, tiles, columns[warpgroup]);
  });
}

/// The first half of a thread's sums is of the gate, and the second half of the matching rows of the up projection.
template <DType Type>
__global__ void __launch_bounds__(threads_for(2), 1)
    swiglu_kernel(const __grid_constant__ Problem<__nv_bfloat16> problem) {
  constexpr int half = tile_outputs / 2;
  __shared__ Columns shared_columns[2];
  for_each_product(problem.factors, [&](const Job& job, int warpgroup, Tiles& tiles) {
    const auto thread = static_cast<int>(threadIdx.x % warpgroup_threads);
    const int own = min(job.output + thread, problem.outputs - 1);
    const float own_scales[2] = {problem.weight_scales[own], problem.weight_scales[problem.outputs + own]};
    const float* x_scales = problem.x_scales + (int64_t{job.sample} * problem.tokens);
    const float token_scales[2] = {x_scales[min(job.first_token(), problem.tokens - 1)],
                                   x_scales[min(job.first_token() + 8, problem.tokens - 1)]};
    uint32_t sums[128];
    multiply<Type>(sums, problem.factors.depth, warpgroup, tiles);
    float* const scales = shared_columns[warpgroup].scales;
    sync_warpgroup(1 + warpgroup);  // Wait for the previous job's readers.
    scales[thread] = own_scales[0];
    scales[half + thread] = own_scales[1];
    sync_warpgroup(1 + warpgroup);
    wgmma_wait<0>();
    fence_operand(sums);
    tiles.consumer_release();
#pragma unroll
    for (int quad = 0; quad < tile_quads / 2; ++quad) {
      const int column = (quad * quad_outputs) + Job::first_column();
      const Vec8 gate_scales = load_vec8(scales + column);
      const Vec8 up_scales = load_vec8(scales + half + column);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        Vec8 y;
#pragma unroll
        for (int i = 0; i < vec8_size; ++i) {
          const float gate = sum_of<Type>(sums[place_of(quad, row, i)]) * token_scales[row];
          const float up = sum_of<Type>(sums[place_of(quad + (tile_quads / 2), row, i)]) * token_scales[row];
          y.at[i] = fast_silu(gate * gate_scales.at[i]) * (up * up_scales.at[i]);
        }
        const int token = job.first_token() + (8 * row);
        store_if(token < problem.tokens && job.output + column < problem.outputs,
                 problem.y.at(job.sample, token) + job.output + column, rounded(y, __nv_bfloat16{}, 1));
      }
    }
  });
}

bool quantized_swiglu(const op::QuantizedSwiGlu& /*op*/, const Tensor& x, const Tensor& x_scales, const Tensor& weight,
                      const Tensor& weight_scales, const Tensor& y) {
  if (y.dtype() != DType::bf16 || y.size(2) % quad_outputs != 0) return false;
  if (!has_aligned_rows(x) || !has_aligned_rows(weight) || !has_aligned_rows(y)) return false;
  const Tensor row_scales = contiguous(x_scales);
  const Tensor column_scales = contiguous(weight_scales);
  const Problem<__nv_bfloat16> problem{.factors = Factors::of(x, weight, /*allows_tail=*/true, /*is_gated=*/true),
                                       .x_scales = row_scales.data<float>(),
                                       .weight_scales = column_scales.data<float>(),
                                       .bias = Elements(Tensor()),
                                       .gates = nullptr,
                                       .residual = StridedRows<const __nv_bfloat16>(Tensor()),
                                       .y_scales = nullptr,
                                       .y = StridedRows<__nv_bfloat16>(y),
                                       .has_gelu = false,
                                       .tokens = static_cast<int>(x.size(1)),
                                       .outputs = static_cast<int>(y.size(2))};
  const auto kernel = x.dtype() == DType::i8 ? swiglu_kernel<DType::i8> : swiglu_kernel<DType::fp8>;
  launch_persistent(reinterpret_cast<const void*>(kernel), problem.factors.grid(), &problem, y);
  return true;
}

bool quantized_linear(const op::QuantizedLinear& op, const Tensor& x, const Tensor& x_scales, const Tensor& weight,
                      const Tensor& weight_scales, const Tensor& bias, const Tensor& gate, const Tensor& residual,
                      const Tensor& y_scales, const Tensor& y) {
  const bool has_gelu = op.activation == Activation::gelu_tanh && !residual;
  if ((y.dtype() != DType::bf16 && y.dtype() != DType::fp8) || y.size(2) % quad_outputs != 0) return false;
  if (op.activation != Activation::none && !has_gelu) return false;
  // A short text's long sums would keep only a few SMs busy, where cuBLASLt has narrow tiles.
  if (x.size(1) <= block_tokens && x.size(2) > 2 * y.size(2) && x.size(2) > 4096) return false;
  if (!has_aligned_rows(x) || !has_aligned_rows(weight) || !has_aligned_rows(residual) || !has_aligned_rows(y))
    return false;

  const Tensor row_scales = contiguous(x_scales);
  const Tensor column_scales = contiguous(weight_scales);
  const Tensor offsets = contiguous(bias);
  const Tensor gates = contiguous(gate);
  const Tensor result_scales = contiguous(y_scales);
  const auto launch = [&]<class Result>(void (*kernel)(Problem<Result>)) {
    const Problem<Result> problem{.factors = Factors::of(x, weight, /*allows_tail=*/true),
                                  .x_scales = row_scales.data<float>(),
                                  .weight_scales = column_scales.data<float>(),
                                  .bias = Elements(offsets),
                                  .gates = gates.data<float>(),
                                  .residual = StridedRows<const __nv_bfloat16>(residual),
                                  .y_scales = result_scales.data<float>(),
                                  .y = StridedRows<Result>(y),
                                  .has_gelu = has_gelu,
                                  .tokens = static_cast<int>(x.size(1)),
                                  .outputs = static_cast<int>(y.size(2))};
    launch_persistent(reinterpret_cast<const void*>(kernel), problem.factors.grid(), &problem, y);
  };
  if (y.dtype() == DType::fp8) {
    launch(linear_kernel<DType::fp8, Fp8>);
  } else {
    launch(x.dtype() == DType::i8 ? linear_kernel<DType::i8, __nv_bfloat16> : linear_kernel<DType::fp8, __nv_bfloat16>);
  }
  return true;
}

}  // namespace

void add_quantized_linear(KernelTable& table) {
  table.add(quantized_linear, KernelTable::Outputs::any_strides);
  table.add(quantized_swiglu, KernelTable::Outputs::any_strides);
}

}  // namespace upslope::cuda::hopper
