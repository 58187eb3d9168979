#pragma once

// Device code's view of a tensor's elements: as floats, one or eight at a time.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <numbers>
#include <type_traits>

#include "upslope/core/tensor.h"

namespace upslope::cuda {

constexpr int block_threads = 256;
constexpr int warp_threads = 32;
constexpr unsigned full_warp_mask = 0xffffffffU;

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

constexpr int vec8_size = 8;

/// A vector of eight consecutive elements, moved with 16-byte accesses.
template <class T>
struct alignas(16) Vec8Of {
  T at[vec8_size];
};
using Vec8 = Vec8Of<float>;

/// std::bit_cast, which device code lacks.
template <class To, class From>
__device__ To device_bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof(To));
  return to;
}

template <class T>
__device__ Vec8 widened(const Vec8Of<T>& stored) {
  Vec8 values;
#pragma unroll
  for (int i = 0; i < vec8_size; ++i) values.at[i] = static_cast<float>(stored.at[i]);
  return values;
}

// These widen a pair of bf16 with one shift or mask each, whereas CUDA's conversion first unpacks it.
__device__ inline float low_of(uint32_t pair) { return device_bit_cast<float>(pair << 16); }
__device__ inline float high_of(uint32_t pair) { return device_bit_cast<float>(pair & 0xffff0000U); }

__device__ inline Vec8 widened(const Vec8Of<__nv_bfloat16>& stored) {
  const auto pairs = device_bit_cast<uint4>(stored);
  return {{low_of(pairs.x), high_of(pairs.x), low_of(pairs.y), high_of(pairs.y), low_of(pairs.z), high_of(pairs.z),
           low_of(pairs.w), high_of(pairs.w)}};
}

/// Values are converted in pairs, which costs the same as converting one.
template <class T>
__device__ Vec8Of<T> narrowed(const Vec8& values) {
  if constexpr (std::is_same_v<T, float>) {
    return values;
  } else {
    const auto pair = [&](int i) {
      if constexpr (std::is_same_v<T, __half>) {
        return device_bit_cast<unsigned>(__floats2half2_rn(values.at[i], values.at[i + 1]));
      } else {
        return device_bit_cast<unsigned>(__floats2bfloat162_rn(values.at[i], values.at[i + 1]));
      }
    };
    return device_bit_cast<Vec8Of<T>>(uint4{pair(0), pair(2), pair(4), pair(6)});
  }
}

/// Loads without converting, which would stall on the load. Returns zeros unless `wanted`.
template <class T>
__device__ Vec8Of<T> fetch_vec8(const T* from, bool wanted = true) {
  uint4 vectors[sizeof(Vec8Of<T>) / sizeof(uint4)] = {};
#pragma unroll
  for (size_t i = 0; i < sizeof(vectors) / sizeof(uint4); ++i) {
    if (wanted) vectors[i] = reinterpret_cast<const uint4*>(from)[i];
  }
  return device_bit_cast<Vec8Of<T>>(vectors);
}

template <class T>
__device__ Vec8 load_vec8(const T* from) {
  return widened(fetch_vec8(from));
}

template <class T>
__device__ void store_vec8(T* to, const Vec8& values) {
  if constexpr (std::is_same_v<T, float>) {
    *reinterpret_cast<Vec8*>(to) = values;
  } else {
    *reinterpret_cast<uint4*>(to) = device_bit_cast<uint4>(narrowed<T>(values));
  }
}

/// Starts to bring memory into the L2 cache. Unlike a load, it holds no register meanwhile.
__device__ inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

/// Elements whose type is known only at run time. The branch costs nothing beside the memory access.
struct Elements {
  void* data;
  DType dtype;

  explicit Elements(const Tensor& tensor) : data(tensor.data()), dtype(tensor.dtype()) {}
  __device__ Elements(void* first, DType type) : data(first), dtype(type) {}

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

  // The vectorised load and store need element `i` to be 16-byte aligned.
  __device__ Vec8 load_vec8(int64_t i) const {
    if (dtype == DType::f32) return cuda::load_vec8(static_cast<const float*>(data) + i);
    if (dtype == DType::bf16) return cuda::load_vec8(static_cast<const __nv_bfloat16*>(data) + i);
    return cuda::load_vec8(static_cast<const __half*>(data) + i);
  }

  __device__ void store(int64_t i, const Vec8& values) const {
    if (dtype == DType::f32) {
      store_vec8(static_cast<float*>(data) + i, values);
    } else if (dtype == DType::bf16) {
      store_vec8(static_cast<__nv_bfloat16*>(data) + i, values);
    } else {
      store_vec8(static_cast<__half*>(data) + i, values);
    }
  }
};

/// Computes __expf in half the instructions, by flushing subnormal results to 0.
__device__ inline float fast_exp(float x) {
  float y = x * std::numbers::log2e_v<float>;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(y));
  return y;
}

/// x * sigmoid(gate)
__device__ inline float gated(float x, float gate) {
  float share = 1 + fast_exp(-gate);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(share));
  return x * share;
}

__device__ inline float silu(float x) { return gated(x, x); }

// (1 + tanh(u)) / 2 is sigmoid(2u).
__device__ inline float gelu_tanh(float x) { return gated(x, x * (1.5957691F + (0.071354816F * x * x))); }

/// Combines the values of each `group` of neighbouring threads, and gives all of them the result. The group is a power
/// of two, and every thread of the block must take part.
template <int Count, class Combine>
__device__ void group_reduce(float (&values)[Count], int group, Combine combine) {
  const auto among = [&](int lanes) {
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (float& value : values) value = combine(value, __shfl_xor_sync(full_warp_mask, value, distance));
    }
  };
  among(min(group, warp_threads));
  if (group <= warp_threads) return;
  __shared__ float of_warp[Count][warp_threads];
  const int warps = group / warp_threads;
  __syncthreads();  // Wait for the previous call's readers.
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if (threadIdx.x % warp_threads == 0) of_warp[i][threadIdx.x / warp_threads] = values[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    values[i] = of_warp[i][((threadIdx.x & -group) / warp_threads) + (threadIdx.x & (warps - 1))];
  }
  among(warps);
}

template <class Combine>
__device__ float group_reduce(float value, int group, Combine combine) {
  float values[] = {value};
  group_reduce(values, group, combine);
  return values[0];
}

template <int Count>
__device__ void group_sum_each(float (&values)[Count], int group) {
  group_reduce(values, group, [](float a, float b) { return a + b; });
}

__device__ inline float group_sum(float value, int group) {
  return group_reduce(value, group, [](float a, float b) { return a + b; });
}

__device__ inline float group_max(float value, int group) {
  return group_reduce(value, group, [](float a, float b) { return fmaxf(a, b); });
}

}  // namespace upslope::cuda
