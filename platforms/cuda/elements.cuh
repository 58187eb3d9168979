#pragma once

// Device code's view of a tensor's elements: as floats, one or eight at a time.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cstdint>

#include "upslope/core/tensor.h"

namespace upslope::cuda {

constexpr int block_threads = 256;
constexpr int warp_threads = 32;
constexpr unsigned whole_warp = 0xffffffffU;

/// Blocks for a grid-stride loop over `count` items.
inline unsigned blocks_for(int64_t count) {
  return static_cast<unsigned>(std::min<int64_t>(divide_up(count, block_threads), int64_t{1} << 20));
}

/// Calls body(i) for this thread's share of the items below `count`.
template <class Index, class Body>
__device__ void for_each_item(Index count, Body body) {
  const Index step = static_cast<Index>(gridDim.x) * blockDim.x;
  for (Index i = (static_cast<Index>(blockIdx.x) * blockDim.x) + threadIdx.x; i < count; i += step) body(i);
}

/// Calls body(T{}), for the C++ type of a floating `dtype`.
template <class Body>
void with_type(DType dtype, const Body& body) {
  if (dtype == DType::f32) {
    body(float{});
  } else if (dtype == DType::bf16) {
    body(__nv_bfloat16{});
  } else {
    body(__half{});
  }
}

constexpr int octet_size = 8;

/// Eight neighbours, moved 16 bytes at a time.
template <class T>
struct alignas(16) OctetOf {
  T at[octet_size];
};
using Octet = OctetOf<float>;

template <class T>
__device__ Octet load_octet(const T* from) {
  const auto stored = *reinterpret_cast<const OctetOf<T>*>(from);
  Octet values;
#pragma unroll
  for (int i = 0; i < octet_size; ++i) values.at[i] = static_cast<float>(stored.at[i]);
  return values;
}

template <class T>
__device__ void store_octet(T* to, const Octet& values) {
  OctetOf<T> stored;
#pragma unroll
  for (int i = 0; i < octet_size; ++i) stored.at[i] = static_cast<T>(values.at[i]);
  *reinterpret_cast<OctetOf<T>*>(to) = stored;
}

/// Elements whose type is known only at run time. The branch costs nothing beside the memory access.
struct Elements {
  void* data;
  DType dtype;

  explicit Elements(const Tensor& tensor) : data(tensor.data()), dtype(tensor.dtype()) {}

  __device__ float load(int64_t i) const {
    if (dtype == DType::f32) return static_cast<const float*>(data)[i];
    if (dtype == DType::bf16) return static_cast<const __nv_bfloat16*>(data)[i];
    return static_cast<const __half*>(data)[i];
  }

  __device__ void store(int64_t i, float value) const {
    if (dtype == DType::f32) {
      static_cast<float*>(data)[i] = value;
    } else if (dtype == DType::bf16) {
      static_cast<__nv_bfloat16*>(data)[i] = value;
    } else {
      static_cast<__half*>(data)[i] = value;
    }
  }

  // These two need `i` on a vector's boundary.
  __device__ Octet load_octet(int64_t i) const {
    if (dtype == DType::f32) return cuda::load_octet(static_cast<const float*>(data) + i);
    if (dtype == DType::bf16) return cuda::load_octet(static_cast<const __nv_bfloat16*>(data) + i);
    return cuda::load_octet(static_cast<const __half*>(data) + i);
  }

  __device__ void store(int64_t i, const Octet& values) const {
    if (dtype == DType::f32) {
      store_octet(static_cast<float*>(data) + i, values);
    } else if (dtype == DType::bf16) {
      store_octet(static_cast<__nv_bfloat16*>(data) + i, values);
    } else {
      store_octet(static_cast<__half*>(data) + i, values);
    }
  }
};

/// x * sigmoid(gate)
__device__ inline float gated(float x, float gate) { return __fdividef(x, 1 + __expf(-gate)); }

__device__ inline float silu(float x) { return gated(x, x); }

// (1 + tanh(u)) / 2 is sigmoid(2u).
__device__ inline float gelu_tanh(float x) { return gated(x, x * (1.5957691F + (0.071354816F * x * x))); }

/// Combines the values of each `group` of neighbouring threads, and gives all of them the result. The group is a power
/// of two, and every thread of the block must take part.
template <class Combine>
__device__ float combine_across(float value, int group, Combine combine) {
  for (int distance = min(group, warp_threads) / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(whole_warp, value, distance));
  }
  if (group <= warp_threads) return value;
  __shared__ float of_warp[warp_threads];
  __syncthreads();  // the last call's readers
  if (threadIdx.x % warp_threads == 0) of_warp[threadIdx.x / warp_threads] = value;
  __syncthreads();
  const float* own = of_warp + ((threadIdx.x & -group) / warp_threads);
  value = own[0];
  for (int warp = 1; warp < group / warp_threads; ++warp) value = combine(value, own[warp]);
  return value;
}

__device__ inline float sum_across(float value, int group) {
  return combine_across(value, group, [](float a, float b) { return a + b; });
}

__device__ inline float max_across(float value, int group) {
  return combine_across(value, group, [](float a, float b) { return fmaxf(a, b); });
}

}  // namespace upslope::cuda
