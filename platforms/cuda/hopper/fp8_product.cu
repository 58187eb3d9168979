// Training's fp8 GEMMs, with per-tensor scales.
//
// The tensor cores truncate fp8 accumulation to 14 bits, so a long sum would shrink. Each pair of K tiles is
// therefore accumulated separately and promoted to fp32. While one warpgroup adds, the other keeps the tensor cores
// busy, which a single tile is too short for.

#include "cuda/hopper/fp8_tiles.cuh"
#include "cuda/hopper/gelu.cuh"
#include "cuda/runtime.h"
#include "upslope/core/copy.h"

namespace upslope::cuda::hopper {
namespace {

using namespace fp8_tiles;

struct Problem {
  Factors factors;
  const float* a_scale;
  const float* b_scale;
  const float* bias;
  Elements other;  // The optional residual or GELU input z, laid out like y.
  Elements y;
  int rows;
  int columns;
};

template <op::Fp8Format Format>
__device__ void add_two_tiles(float (&sums)[128], uint32_t (&part)[64], Tiles& tiles, int warpgroup) {
  const uint32_t both[] = {tiles.consumer_wait(), tiles.next().consumer_wait()};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    fence_operand(part);
    wgmma_fence();
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      const uint64_t left = matrix_descriptor<tile_depth>(both[tile] + (warpgroup * warpgroup_tokens * tile_depth));
      const uint64_t right = matrix_descriptor<tile_depth>(both[tile] + x_bytes + (half * weight_bytes / 2));
#pragma unroll
      for (uint32_t at = 0; at < tile_depth; at += step_bytes)
        wgmma_fp8<Format>(part, advanced(left, at), advanced(right, at), tile > 0 || at > 0);
      wgmma_commit();
    }
    if (half == 1) {
      wgmma_wait<1>();
      tiles.consumer_release();
    }
    wgmma_wait<0>();
    fence_operand(part);
    if (half == 1) tiles.consumer_release();
#pragma unroll
    for (int i = 0; i < 64; ++i) sums[(64 * half) + i] += __uint_as_float(part[i]);
  }
}

/// This thread's vectors of y: calls body(quad, row, offset, is_inside) for the quads from `First` to `End`.
template <int First, int End, class Body>
__device__ void for_each_vec8(const Problem& problem, const Job& job, Body body) {
#pragma unroll
  for (int quad = First; quad < End; ++quad) {
    const int column = job.output + (quad * quad_outputs) + Job::first_column();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int token = job.first_token() + (8 * row);
      body(quad, row, (int64_t{token} * problem.columns) + column, token < problem.rows && column < problem.columns);
    }
  }
}

/// Two threads take each row of the block's tile.
template <class T>
__device__ void prefetch_other(const Problem& problem, const Job& job) {
  constexpr int line = 128 / sizeof(T);
  const int token = job.token + static_cast<int>(threadIdx.x / 2);
  const T* row = static_cast<const T*>(problem.other.data) + (int64_t{token} * problem.columns);
  const int end = token < problem.rows ? min(job.output + tile_outputs, problem.columns) : 0;
#pragma unroll 1
  for (int column = job.output + (static_cast<int>(threadIdx.x % 2) * line); column < end; column += 2 * line) {
    prefetch(row + column);
  }
}

/// Stores change(product + bias, other) for as many quads at a time as the registers hold.
template <class T, int First = 0, class Change>
__device__ void write(const Problem& problem, const Job& job, const float (&sums)[128], float scale,
                      const float* biases, Change change) {
  constexpr int quads = tile_quads / sizeof(T);
  Vec8Of<T> others[quads][2];
  for_each_vec8<First, First + quads>(problem, job, [&](int quad, int row, int64_t at, bool is_inside) {
    const T* other = static_cast<const T*>(problem.other.data);
    others[quad - First][row] = fetch_vec8(other + at, is_inside && other != nullptr);
  });
  for_each_vec8<First, First + quads>(problem, job, [&](int quad, int row, int64_t at, bool is_inside) {
    const Vec8 bias = load_vec8(biases + (quad * quad_outputs) + Job::first_column());
    Vec8 y = widened(others[quad - First][row]);
#pragma unroll
    for (int i = 0; i < vec8_size; ++i)
      y.at[i] = change(fmaf(sums[place_of(quad, row, i)], scale, bias.at[i]), y.at[i]);
    T* place = static_cast<T*>(problem.y.data) + at;
    if constexpr (std::is_same_v<T, float>) {
      if (is_inside) store_vec8(place, y);
    } else {
      store_if(is_inside, place, device_bit_cast<uint4>(narrowed<T>(y)));
    }
  });
  if constexpr (First + quads < tile_quads) write<T, First + quads>(problem, job, sums, scale, biases, change);
}

template <op::Fp8Format Format, class T, bool HasSlope>
__global__ void __launch_bounds__(threads_for(2), 1) product_kernel(const __grid_constant__ Problem problem) {
  __shared__ alignas(vector_bytes) float biases[2][tile_outputs];
  for_each_product(problem.factors, [&](const Job& job, int warpgroup, Tiles& tiles) {
    // The epilogue's inputs are loaded before the mainloop, which hides the latency.
    const int own_column = static_cast<int>(threadIdx.x % warpgroup_threads) * 2;
    const bool has_bias = problem.bias != nullptr && job.output + own_column < problem.columns;
    const float2 bias = has_bias ? *reinterpret_cast<const float2*>(problem.bias + job.output + own_column) : float2{};
    const float2 scales{*problem.a_scale, *problem.b_scale};
    const int last_tiles = max(problem.factors.depth - (8 * tile_depth), 0);

    float sums[128] = {};
    uint32_t part[64] = {};
#pragma unroll 1
    for (int done = 0; done < problem.factors.depth; done += 2 * tile_depth) {
      if (done == last_tiles && problem.other.data != nullptr) prefetch_other<T>(problem, job);
      add_two_tiles<Format>(sums, part, tiles, warpgroup);
    }

    sync_warpgroup(1 + warpgroup);  // Wait for the previous job's readers.
    *reinterpret_cast<float2*>(&biases[warpgroup][own_column]) = bias;
    sync_warpgroup(1 + warpgroup);
    write<T>(problem, job, sums, scales.x * scales.y, biases[warpgroup],
             [](float x, float other) { return HasSlope ? x * gelu_slope(other) : x + other; });
  });
}

template <op::Fp8Format Format, class T>
auto kernel_for(const Tensor& z) {
  return z ? product_kernel<Format, T, true> : product_kernel<Format, T, false>;
}

bool fp8_product(const op::Fp8Product& op, const Tensor& a, const Tensor& a_scale, const Tensor& b,
                 const Tensor& b_scale, const Tensor& bias, const Tensor& added, const Tensor& z, const Tensor& y) {
  if ((added && z) || !has_aligned_rows(y)) return false;
  const Tensor offsets = packed(bias, DType::f32);
  const Tensor other = packed(z ? z : added, y.dtype());
  const Problem problem{.factors = Factors::of(a, b),
                        .a_scale = a_scale.data<float>(),
                        .b_scale = b_scale.data<float>(),
                        .bias = offsets.data<float>(),
                        .other = Elements(other),
                        .y = Elements(y),
                        .rows = static_cast<int>(op.rows),
                        .columns = static_cast<int>(op.columns)};
  with_type(y.dtype(), [&]<class T>(T /*type*/) {
    using enum op::Fp8Format;
    const auto kernel = op.format == e4m3 ? kernel_for<e4m3, T>(z) : kernel_for<e5m2, T>(z);
    launch_persistent(reinterpret_cast<const void*>(kernel), grid_for(problem.factors.order.jobs()), &problem, y);
  });
  return true;
}

}  // namespace

void add_fp8_product(KernelTable& table) {
  table.add(+[](const op::OffersFp8Training& /*question*/) { return true; });
  table.add(fp8_product);
}

}  // namespace upslope::cuda::hopper
