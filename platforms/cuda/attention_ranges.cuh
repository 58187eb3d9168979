#pragma once

// The offset and the scales that fit attention's keys and results into 8 bits.

#include <limits>

#include "cuda/quantized.cuh"

namespace upslope::cuda {

/// The scales of fp8 outputs. An output is a weighted mean of values, so a scale that covers all values covers it.
struct ResultScales {
  float* of_values = nullptr;    // One scale, which the preceding kernel raises from zero.
  const float* least = nullptr;  // An optional minimum scale per query.
  float* chosen = nullptr;

  /// Returns what to divide a query's results by. Every head chooses the same, and the first stores it.
  __device__ float choose(int64_t query, int head) const {
    const float scale = abs_max(*of_values, least != nullptr ? least[query] : 0);
    if (head == 0) chosen[query] = scale;
    return fmaxf(scale, std::numeric_limits<float>::min());  // zeros stay zeros
  }
};

/// ResultScales with their memory. All are null if the op's output `scales` is absent.
class OwnedResultScales : public ResultScales {
 public:
  OwnedResultScales(const Tensor& least_scales, const Tensor& scales);

 private:
  Tensor of_values_;
  Tensor least_;
};

/// An atomic max on the bits works because scales are not negative. A NaN compares above them all.
__device__ inline void raise_scale(float* scale, float least) {
  atomicMax(reinterpret_cast<int*>(scale), __float_as_int(fabsf(least)));
}

/// Raises `value_scale`, unless it is null, to the fp8 scale of all of v. The heads must be aligned.
void raise_to_values(const Tensor& v, float* value_scale);

/// Returns an fp32 vector near each head's mean key, [batch, heads, 1, dim]. Subtracting it from the keys leaves the
/// softmax unchanged.
Tensor centre_of_keys(const Tensor& k);

}  // namespace upslope::cuda
