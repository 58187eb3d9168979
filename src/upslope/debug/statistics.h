#pragma once

#include <cmath>
#include <span>

#include "upslope/core/tensor.h"

namespace upslope {

/// Of a set of values. All but the three counts of other kinds are over the finite ones.
struct Statistics {
  int64_t finite = 0;
  int64_t nans = 0;
  int64_t plus_infinities = 0;
  int64_t minus_infinities = 0;
  double min = HUGE_VAL;
  double max = -HUGE_VAL;
  double mean = 0;
  double squared_deviations = 0;
  double l1_norm = 0;
  double least_magnitude = HUGE_VAL;  // but for zero

  static Statistics of(std::span<const float> values);
  /// Reads the values back from the device, a bounded part at a time.
  static Statistics of(const Tensor& x);

  /// Takes in another set.
  void join(const Statistics& other);

  int64_t non_finite() const { return nans + plus_infinities + minus_infinities; }
  double largest_magnitude() const { return std::max(-min, max); }
  /// With Bessel's correction, as PyTorch's.
  double deviation() const { return std::sqrt(squared_deviations / static_cast<double>(finite - 1)); }
  double l2_norm() const { return std::sqrt(squared_deviations + (static_cast<double>(finite) * mean * mean)); }
  double dynamic_range() const { return std::log2(largest_magnitude() / least_magnitude); }
};

}  // namespace upslope
