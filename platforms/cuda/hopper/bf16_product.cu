// Training's bf16 GEMMs, fused with an activation, its derivative or the bias gradient. A plain GEMM gains nothing
// here, and is left to cuBLASLt.

#include "cuda/column_sums.cuh"
#include "cuda/hopper/bf16_product.cuh"
#include "cuda/hopper/gelu.cuh"
#include "cuda/runtime.h"
#include "upslope/core/copy.h"
#include "upslope/core/product_attributes.h"

namespace upslope::cuda::hopper {
namespace {

using namespace bf16_product;
using op::Curve;

__device__ float2 from_pair(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
}

__device__ float2 pair_at(const float (&sums)[128], int slice, int i) {
  return {sums[(32 * slice) + (2 * i)], sums[(32 * slice) + (2 * i) + 1]};
}

template <Curve C>
__device__ float value_at(float a) {
  return C == Curve::silu ? silu(a) : fast_gelu_tanh(a);
}

template <Curve C>
__device__ float slope_at(float a) {
  if constexpr (C != Curve::silu) return gelu_slope(a);
  const float share = gated(1, a);
  return share * fmaf(a, 1 - share, 1);
}

/// The bias of this thread's columns. It is loaded before the mainloop, which hides the latency.
class Bias {
 public:
  __device__ Bias(const Problem& problem, const Job& job) {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int column = job.column + column_of(4 * i);
      const bool is_there = problem.bias != nullptr && column < problem.columns;
      pairs_[i] = is_there ? *reinterpret_cast<const uint32_t*>(problem.bias + column) : 0;
    }
  }

  __device__ float2 added_to(const float (&sums)[128], int slice, int i) const {
    const float2 sum = pair_at(sums, slice, i);
    const float2 bias = from_pair(pairs_[(8 * slice) + (i / 2)]);
    return {sum.x + bias.x, sum.y + bias.y};
  }

 private:
  uint32_t pairs_[32];
};

__global__ void __launch_bounds__(threads_for(2), 1) gelu_kernel(const __grid_constant__ Problem problem) {
  for_each_product<false, false>(problem, [&](const Job& job, int warpgroup, Tiles& tiles, TileWriter& writer) {
    const Bias bias(problem, job);
    float sums[128];
    multiply<false, false>(sums, problem, warpgroup, tiles);
#pragma unroll
    for (int slice = 0; slice < tile_slices; ++slice) {
      Slice y;
      Slice z;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float2 sum = bias.added_to(sums, slice, i);
        y[i] = to_pair(fast_gelu_tanh(sum.x), fast_gelu_tanh(sum.y));
        z[i] = to_pair(sum.x, sum.y);
      }
      writer.write(problem.results[1], job, slice, z);
      writer.write(problem.results[0], job, slice, y);
    }
  });
}

/// The activation reads the GEMM outputs after rounding to bf16, so that the backward recomputes the same values.
template <Curve C>
__global__ void __launch_bounds__(threads_for(2), 1) glu_kernel(const __grid_constant__ Problem problem) {
  for_each_product<false, false>(problem, [&](const Job& job, int warpgroup, Tiles& tiles, TileWriter& writer) {
    float sums[128];
    multiply<false, false>(sums, problem, warpgroup, tiles);
#pragma unroll
    for (int slice = 0; slice < tile_slices / 2; ++slice) {
      Slice products[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const float2 sum = pair_at(sums, slice + (2 * half), i);
          products[half][i] = to_pair(sum.x, sum.y);
        }
        writer.write(problem.results[1 + half], job, slice, products[half]);
      }
      Slice y;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float2 a = from_pair(products[0][i]);
        const float2 b = from_pair(products[1][i]);
        y[i] = to_pair(value_at<C>(a.x) * b.x, value_at<C>(a.y) * b.y);
      }
      writer.write(problem.results[0], job, slice, y);
    }
  });
}

template <Curve C, bool IsGated>
__global__ void __launch_bounds__(threads_for(2), 1) slope_kernel(const __grid_constant__ Problem problem) {
  for_each_product<false, true>(problem, [&](const Job& job, int warpgroup, Tiles& tiles, TileWriter& writer) {
    float sums[128];
    multiply<false, true>(sums, problem, warpgroup, tiles);
#pragma unroll
    for (int slice = 0; slice < tile_slices; ++slice) {
      Slice read[2];
      Slice results[3];
      const uint32_t tile = tiles.consumer_wait();
      read_slice(tile, 0, read[0]);
      if constexpr (IsGated) read_slice(tile, 1, read[1]);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float2 dh = pair_at(sums, slice, i);
        const float2 a = from_pair(read[0][i]);
        const float2 b = IsGated ? from_pair(read[1][i]) : float2{1, 1};
        const float2 value{value_at<C>(a.x), value_at<C>(a.y)};
        results[0][i] = to_pair(dh.x * slope_at<C>(a.x) * b.x, dh.y * slope_at<C>(a.y) * b.y);
        results[1][i] = to_pair(dh.x * value.x, dh.y * value.y);
        results[2][i] = to_pair(value.x * b.x, value.y * b.y);
      }
      writer.write(problem.results[0], job, slice, results[0]);
      tiles.consumer_release();
      if constexpr (IsGated) {
        writer.write(problem.results[1], job, slice, results[1]);
        writer.write(problem.results[2], job, slice, results[2]);
      }
    }
  });
}

/// Tiles in the same rows read the same x, so they split its K steps between them to compute the bias gradient.
__global__ void __launch_bounds__(threads_for(2), 1) gradients_kernel(const __grid_constant__ Problem problem) {
  for_each_product<true, true>(problem, [&](const Job& job, int warpgroup, Tiles& tiles, TileWriter& writer) {
    const uint32_t thread = threadIdx.x % warpgroup_threads;
    // Eight threads take each row of a box, whose vectors are swizzled.
    const uint32_t own = (thread / 8 * row_bytes) + (((thread % 8) ^ (thread / 8 % 8)) * 16);
    const int first = job.across * problem.steps / problem.order.across;
    const int end = (job.across + 1) * problem.steps / problem.order.across;
    Vec8 totals{};
    float sums[128];
    multiply<true, true>(sums, problem, warpgroup, tiles, [&](int step, uint32_t box) {
      if (step < first || step >= end) return;
#pragma unroll
      for (uint32_t at = 0; at < box_bytes; at += warp_box_bytes) {
        const Vec8 terms = load_vec8(&shared_at<__nv_bfloat16>(box + at + own));
        for (int i = 0; i < vec8_size; ++i) totals.at[i] += terms.at[i];
      }
      __syncwarp();
    });
#pragma unroll
    for (int slice = 0; slice < tile_slices; ++slice) {
      Slice y;
#pragma unroll
      for (int i = 0; i < 16; ++i) y[i] = to_pair(pair_at(sums, slice, i).x, pair_at(sums, slice, i).y);
      writer.write(problem.results[0], job, slice, y);
    }
    for (float& total : totals.at) {
      total += __shfl_xor_sync(full_warp_mask, total, 8);
      total += __shfl_xor_sync(full_warp_mask, total, 16);
    }
    const int64_t part = (job.across * warpgroup_warps) + (thread / warp_threads);
    float* place =
        problem.row_sums + (part * problem.order.bands * cluster_blocks * block_rows) + job.row + (warpgroup * side);
    if (thread % warp_threads < 8) store_vec8(place + (thread % 8 * vec8_size), totals);
  });
}

/// The matrices of one launch, each as it lies in memory. Those that the kernel has no use for are absent.
struct Matrices {
  Tensor x;
  std::array<Tensor, 2> weights;
  std::array<Tensor, 2> others;
  std::array<Tensor, 3> results;

  int64_t bands() const { return divide_up(results[0].size(0), int64_t{cluster_blocks} * block_rows); }
  int64_t tile_columns() const { return (weights[1] ? tile_slices / 2 : tile_slices) * side; }
  int64_t tiles_across() const { return divide_up(results[0].size(1), tile_columns()); }
};

bool is_reachable(const Tensor& x) {
  return !x || (x.dtype() == DType::bf16 && x.count() > 0 && x.size(0) < INT32_MAX / 2 && x.size(1) < INT32_MAX / 2 &&
                x.size(1) % vec8_size == 0 && x.stride(0) >= x.size(1) && has_aligned_rows(x));
}

/// A large-K GEMM whose tiles would leave many SMs idle goes to cuBLASLt, which has smaller tiles and split-K.
bool suits(const Matrices& all, int64_t depth) {
  if (!is_reachable(all.x) || !std::ranges::all_of(all.weights, is_reachable) ||
      !std::ranges::all_of(all.others, is_reachable) || !std::ranges::all_of(all.results, is_reachable)) {
    return false;
  }
  constexpr int64_t short_depth = 512;
  const int64_t room = round_up(all.bands() * all.tiles_across(), multiprocessor_count() / cluster_blocks) *
                       cluster_blocks * block_rows * all.tile_columns();
  return depth <= short_depth || 5 * all.results[0].count() >= 4 * room;
}

void launch(void (*kernel)(Problem), const Matrices& all, int64_t depth, const Tensor& bias = {},
            const Tensor& row_sums = {}) {
  const auto boxes = [](const Tensor& x, int64_t rows = side) {
    return x ? make_tensor_map(x.unsqueeze(0).unsqueeze(0), {1, 1, rows, side}) : CUtensorMap{};
  };
  const auto& [x, weights, others, results] = all;
  const Tensor offsets = packed(bias, DType::bf16);
  const Problem problem{
      .x = boxes(x),
      .weights = {boxes(weights[0]), boxes(weights[weights[1] ? 1 : 0])},
      .others = {boxes(others[0]), boxes(others[1])},
      .results = {boxes(results[0], warp_rows), boxes(results[1], warp_rows), boxes(results[2], warp_rows)},
      .bias = static_cast<const __nv_bfloat16*>(offsets.data()),
      .row_sums = row_sums.data<float>(),
      .other_count = (others[0] ? 1 : 0) + (others[1] ? 1 : 0),
      .columns = static_cast<int>(results[0].size(1)),
      .steps = static_cast<int>(divide_up(depth, side)),
      .tile_columns = static_cast<int>(all.tile_columns()),
      .order = {static_cast<int>(all.bands()), static_cast<int>(all.tiles_across()), false}};
  const Grid grid{threads_for(2), cluster_blocks, Tiles::shared_bytes_for(1) + TileWriter::bytes, problem.order.jobs()};
  launch_persistent(reinterpret_cast<const void*>(kernel), grid, &problem, results[0]);
}

bool launch_if_suited(void (*kernel)(Problem), const Matrices& all, const Tensor& bias = {}) {
  if (!suits(all, all.x.size(1))) return false;
  launch(kernel, all, all.x.size(1), bias);
  return true;
}

bool linear_gelu(const op::LinearGelu& /*op*/, const Tensor& x, const Tensor& weight, const Tensor& bias,
                 const Tensor& y, const Tensor& z) {
  const std::array<Tensor, 3> results{as_rows(y), as_rows(z)};
  return weight.rank() == 2 && results[0].shares_storage(y) && results[1].shares_storage(z) &&
         launch_if_suited(gelu_kernel, {as_rows(x), {weight}, {}, results}, bias);
}

bool linear_glu(const op::LinearGlu& op, const Tensor& x, const Tensor& gate, const Tensor& up, const Tensor& y,
                const Tensor& a, const Tensor& b) {
  if (op.curve != Curve::silu && op.curve != Curve::gelu_tanh) return false;
  const auto kernel = op.curve == Curve::silu ? glu_kernel<Curve::silu> : glu_kernel<Curve::gelu_tanh>;
  return launch_if_suited(kernel, {x, {gate, up}, {}, {y, a, b}});
}

bool activated_linear_backward(const op::ActivatedLinearBackward& op, const Tensor& dy, const Tensor& weight,
                               const Tensor& a, const Tensor& b, const Tensor& da, const Tensor& db, const Tensor& h) {
  const Matrices all{dy, {weight}, {a, b}, {da, db, h}};
  if (op.curve == Curve::silu) return b && launch_if_suited(slope_kernel<Curve::silu, true>, all);
  const auto kernel = b ? slope_kernel<Curve::gelu_tanh, true> : slope_kernel<Curve::gelu_tanh, false>;
  return op.curve == Curve::gelu_tanh && launch_if_suited(kernel, all);
}

bool linear_gradients(const op::LinearGradients& /*op*/, const Tensor& dy, const Tensor& x, const Tensor& dweight,
                      const Tensor& sums) {
  const Matrices all{dy, {x}, {}, {dweight}};
  if (!suits(all, dy.size(0))) return false;
  const Shape shape{1, all.tiles_across() * warpgroup_warps, all.bands() * cluster_blocks * block_rows};
  const Tensor parts({shape, DType::f32}, dy.device());
  launch(gradients_kernel, all, dy.size(0), {}, parts);
  sum_parts(parts.narrow(2, 0, dy.size(1)), sums);
  return true;
}

}  // namespace

void add_bf16_products(KernelTable& table) {
  table.add(linear_gelu, KernelTable::Outputs::any_strides);
  table.add(linear_glu);
  table.add(activated_linear_backward);
  table.add(linear_gradients);
}

}  // namespace upslope::cuda::hopper
