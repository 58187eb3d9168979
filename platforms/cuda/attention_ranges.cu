#include "cuda/attention_ranges.cuh"
#include "cuda/block_choice.h"
#include "cuda/runtime.h"
#include "cuda/strided_rows.cuh"
#include "upslope/core/copy.h"

namespace upslope::cuda {
namespace {

constexpr int peak_keys = 128;

/// The grid is [runs of peak_keys, heads, batch].
template <class T>
__global__ void __launch_bounds__(block_threads)
    peak_kernel(StridedRows<const T> v, int keys, int vec8s, float* value_scale) {
  float peak = 0;
#pragma unroll 4
  for (auto i = static_cast<int>(threadIdx.x); i < peak_keys * vec8s; i += block_threads) {
    const int key = min((static_cast<int>(blockIdx.x) * peak_keys) + (i / vec8s), keys - 1);
    for (const float value : load_vec8(v.at(blockIdx.z, key, blockIdx.y) + (i % vec8s * vec8_size)).at) {
      peak = abs_max(peak, value);
    }
  }
  const Quantizer<DType::fp8> quantizer(peak, block_threads);
  if (threadIdx.x == 0) raise_scale(value_scale, quantizer.scale());
}

}  // namespace

OwnedResultScales::OwnedResultScales(const Tensor& least_scales, const Tensor& scales)
    : of_values_(scales ? zeros({{1}, DType::f32}, scales.device()) : Tensor()), least_(contiguous(least_scales)) {
  of_values = of_values_.data<float>();
  least = least_.data<float>();
  chosen = scales.data<float>();
}

void raise_to_values(const Tensor& v, float* value_scale) {
  if (value_scale == nullptr) return;
  const dim3 grid(divide_up(v.size(1), peak_keys), v.size(2), v.size(0));
  with_type(v.dtype(), [&]<class T>(T /*type*/) {
    peak_kernel<<<grid, block_threads, 0, stream_of(v)>>>(StridedRows<const T>(v), static_cast<int>(v.size(1)),
                                                          static_cast<int>(v.size(3) / vec8_size), value_scale);
  });
}

Tensor centre_of_keys(const Tensor& k) {
  // Any vector near the mean serves as well, so evenly spaced keys stand for all.
  const int64_t step = divide_up(k.size(1), 512);
  const int64_t count = k.size(1) / step;
  Tensor centre({{k.size(0), k.size(2), 1, k.size(3)}, DType::f32}, k.device());
  pool_tokens({count}, k.narrow(1, 0, count * step).unflatten(1, {count, step}).select(2, 0), centre);
  return centre;
}

}  // namespace upslope::cuda
