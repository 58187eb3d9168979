#pragma once

// Device code that makes 8-bit values.

#include <cuda_fp8.h>

#include "cuda/elements.cuh"
#include "upslope/core/lossy_attributes.h"

namespace upslope::cuda {

/// The larger magnitude. As bits, a NaN is above them all, and so is not lost.
__device__ inline float larger_magnitude(float a, float b) {
  return __int_as_float(max(__float_as_int(fabsf(a)), __float_as_int(fabsf(b))));
}

/// Rounds values that share a scale to i8 or fp8.
template <DType Type>
class Quantizer {
 public:
  /// `peak` is this thread's largest magnitude, and a `group` of threads share the scale, as in combine_across.
  __device__ Quantizer(float peak, int group)
      : scale_(combine_across(peak, group, larger_magnitude) / op::largest_of(Type)),
        inverse_(scale_ > 0 ? 1 / scale_ : 0) {}

  __device__ float scale() const { return scale_; }

  /// Four neighbours.
  __device__ uint32_t word(const float* values) const {
    const float4 x{values[0] * inverse_, values[1] * inverse_, values[2] * inverse_, values[3] * inverse_};
    if constexpr (Type == DType::fp8) {
      return __nv_fp8x4_e4m3(x).__x;
    } else {
      const auto rounded = [](float value) { return __float_as_uint(value + 0x1.8p23F); };  // in the low bits
      return __byte_perm(__byte_perm(rounded(x.x), rounded(x.y), 0x40), __byte_perm(rounded(x.z), rounded(x.w), 0x40),
                         0x5410);
    }
  }

  __device__ uint2 words(const Octet& values) const { return {word(&values.at[0]), word(&values.at[4])}; }

 private:
  float scale_;
  float inverse_;
};

}  // namespace upslope::cuda
