// Training's fp8 products, with one scale for each factor.
//
// The tensor cores cut fp8 sums to 14 bits, so a long sum would shrink. Every so often its bulk is therefore moved to
// a bf16 number beside it, and only what that rounding leaves goes on. Nothing is lost, and it takes half the registers
// of a second fp32 sum.

#include "cuda/hopper/byte_linear.cuh"
#include "cuda/runtime.h"
#include "upslope/core/copy.h"

namespace upslope::cuda::hopper {
namespace {

using namespace byte_linear;

constexpr int promoted_depth = 1024;

struct Problem {
  Factors factors;
  const float* a_scale;
  const float* b_scale;
  Elements bias;
  Elements other;  // what is added, or z; it is laid out as y is, and may be absent
  Elements y;
  bool has_slope;
  int rows;
  int columns;
};

__device__ float2 widened_pair(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
}

__device__ void promote(uint32_t (&sums)[128], uint32_t (&bulk)[64], bool is_last) {
#pragma unroll
  for (int i = 0; i < 64; ++i) {
    const float2 before = widened_pair(bulk[i]);
    const float2 whole{__uint_as_float(sums[2 * i]) + before.x, __uint_as_float(sums[(2 * i) + 1]) + before.y};
    bulk[i] = is_last ? 0 : to_pair(whole.x, whole.y);
    const float2 after = widened_pair(bulk[i]);
    sums[2 * i] = __float_as_uint(whole.x - after.x);
    sums[(2 * i) + 1] = __float_as_uint(whole.y - after.y);
  }
}

__device__ float gelu_slope(float z) {
  const float tanh = quick_tanh(z * (0.79788456F + (0.035677408F * z * z)));
  return fmaf(z * (1 - (tanh * tanh)), 0.39894228F + (0.053516112F * z * z), fmaf(tanh, 0.5F, 0.5F));
}

/// This thread's octets of y: calls body(quad, row, offset, is_inside) for the quads from `First` to `End`.
template <int First, int End, class Body>
__device__ void for_each_octet(const Problem& problem, const Job& job, Body body) {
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

/// Stores change(product + bias, other) for as many quads at a time as the registers hold.
template <class T, int First = 0, class Change>
__device__ void write(const Problem& problem, const Job& job, const uint32_t (&sums)[128], float scale,
                      const float* biases, Change change) {
  constexpr int quads = 2 * tile_quads / sizeof(T);
  OctetOf<T> others[quads][2];
  for_each_octet<First, First + quads>(problem, job, [&](int quad, int row, int64_t at, bool is_inside) {
    const T* other = static_cast<const T*>(problem.other.data);
    others[quad - First][row] = fetch_octet(other + at, is_inside && other != nullptr);
  });
  for_each_octet<First, First + quads>(problem, job, [&](int quad, int row, int64_t at, bool is_inside) {
    const Octet bias = load_octet(biases + (quad * quad_outputs) + Job::first_column());
    Octet y = widened(others[quad - First][row]);
#pragma unroll
    for (int i = 0; i < octet_size; ++i) {
      y.at[i] = change(fmaf(__uint_as_float(sums[place_of(quad, row, i)]), scale, bias.at[i]), y.at[i]);
    }
    const auto vectors = with_bits<std::array<uint4, sizeof(T) / 2>>(narrowed<T>(y));
    uint4* place = reinterpret_cast<uint4*>(static_cast<T*>(problem.y.data) + at);
    for (const uint4& vector : vectors) store_if(is_inside, place++, vector);
  });
  if constexpr (First + quads < tile_quads) write<T, First + quads>(problem, job, sums, scale, biases, change);
}

template <op::Fp8Format Format, class T>
__global__ void __launch_bounds__(threads_for(2), 1) product_kernel(const __grid_constant__ Problem problem) {
  __shared__ alignas(vector_bytes) float biases[2][tile_outputs];
  for_each_product(problem.factors, [&](const Job& job, int warpgroup, Tiles& tiles) {
    sync_warpgroup(1 + warpgroup);  // the last job's readers
    for (int column = static_cast<int>(threadIdx.x % warpgroup_threads); column < tile_outputs;
         column += warpgroup_threads) {
      const bool has_bias = problem.bias.data != nullptr && job.output + column < problem.columns;
      biases[warpgroup][column] = has_bias ? problem.bias.load(job.output + column) : 0;
    }
    const float scale = *problem.a_scale * *problem.b_scale;
    uint32_t sums[128];
    uint32_t bulk[64] = {};
    // The warpgroups pause in turn, so that the tensor cores never do.
    int depth = warpgroup == 0 ? promoted_depth : promoted_depth / 2;
    for (int left = problem.factors.depth; true; left -= depth, depth = promoted_depth) {
      if (left <= depth && problem.other.data != nullptr) {
        for_each_octet<0, tile_quads>(problem, job, [&](int /*quad*/, int /*row*/, int64_t at, bool is_inside) {
          if (is_inside) prefetch(static_cast<const T*>(problem.other.data) + at);
        });
      }
      multiply<DType::fp8, Format>(sums, min(left, depth), warpgroup, tiles, left < problem.factors.depth);
      await_products<0>();
      pin(sums);
      tiles.release_tile();
      if (left <= depth) break;
      promote(sums, bulk, false);
      pin(sums);
    }
    promote(sums, bulk, true);
    sync_warpgroup(1 + warpgroup);
    if (problem.has_slope) {
      write<T>(problem, job, sums, scale, biases[warpgroup], [](float x, float z) { return x * gelu_slope(z); });
    } else {
      write<T>(problem, job, sums, scale, biases[warpgroup], [](float x, float added) { return x + added; });
    }
  });
}

bool fp8_product(const op::Fp8Product& op, const Tensor& a, const Tensor& a_scale, const Tensor& b,
                 const Tensor& b_scale, const Tensor& bias, const Tensor& added, const Tensor& z, const Tensor& y) {
  if ((added && z) || !has_aligned_rows(y)) return false;
  const Tensor offsets = contiguous(bias);
  const Tensor other = packed(z ? z : added, y.dtype());
  const Problem problem{.factors = Factors::of(a.unsqueeze(0), b),
                        .a_scale = a_scale.data<float>(),
                        .b_scale = b_scale.data<float>(),
                        .bias = Elements(offsets),
                        .other = Elements(other),
                        .y = Elements(y),
                        .has_slope = static_cast<bool>(z),
                        .rows = static_cast<int>(op.rows),
                        .columns = static_cast<int>(op.columns)};
  with_type(y.dtype(), [&]<class T>(T /*type*/) {
    using enum op::Fp8Format;
    const auto kernel = op.format == e4m3 ? product_kernel<e4m3, T> : product_kernel<e5m2, T>;
    launch_resident(reinterpret_cast<const void*>(kernel), problem.factors.grid(), &problem, y);
  });
  return true;
}

}  // namespace

void add_fp8_product(KernelTable& table) {
  table.add(+[](const op::OffersFp8Training& /*question*/) { return true; });
  table.add(fp8_product);
}

}  // namespace upslope::cuda::hopper
