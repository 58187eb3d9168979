#include "upslope/debug/statistics.h"

#include <algorithm>

namespace upslope {

Statistics Statistics::of(std::span<const float> values) {
  Statistics s;
  double sum = 0;
  for (const double value : values) {
    if (!std::isfinite(value)) {
      int64_t& infinities = value > 0 ? s.plus_infinities : s.minus_infinities;
      ++(std::isnan(value) ? s.nans : infinities);
      continue;
    }
    ++s.finite;
    sum += value;
    s.min = std::min(s.min, value);
    s.max = std::max(s.max, value);
    s.l1_norm += std::abs(value);
    if (value != 0) s.least_magnitude = std::min(s.least_magnitude, std::abs(value));
  }
  s.mean = s.finite == 0 ? 0 : sum / static_cast<double>(s.finite);
  for (const double value : values) {
    if (std::isfinite(value)) s.squared_deviations += (value - s.mean) * (value - s.mean);
  }
  return s;
}

Statistics Statistics::of(const Tensor& x) {
  constexpr int64_t most_at_once = 1 << 22;
  if (x.count() <= most_at_once) return of(x.to_host());
  const auto axis = static_cast<int>(std::ranges::max_element(x.shape()) - x.shape().begin());
  const int64_t half = x.size(axis) / 2;
  Statistics both = of(x.narrow(axis, 0, half));
  both.join(of(x.narrow(axis, half, x.size(axis) - half)));
  return both;
}

void Statistics::join(const Statistics& other) {
  if (other.finite > 0) {
    const double share = static_cast<double>(other.finite) / static_cast<double>(finite + other.finite);
    const double gap = other.mean - mean;
    squared_deviations += other.squared_deviations + (gap * gap * share * static_cast<double>(finite));
    mean += gap * share;
  }
  finite += other.finite;
  nans += other.nans;
  plus_infinities += other.plus_infinities;
  minus_infinities += other.minus_infinities;
  min = std::min(min, other.min);
  max = std::max(max, other.max);
  l1_norm += other.l1_norm;
  least_magnitude = std::min(least_magnitude, other.least_magnitude);
}

}  // namespace upslope
