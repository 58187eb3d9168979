#pragma once

#include "support/maths.h"
#include "upslope/core/decode.h"
#include "upslope/ops/quantized.h"

namespace upslope::test {

inline double peak_of(const Exact& values) { return std::max(std::ranges::max(values), -std::ranges::min(values)); }

/// Multiplies each group of values by ConvRot's matrix. That is a Kronecker power of the 4x4 matrix whose entries are
/// 1/2, but -1/2 on the antidiagonal.
inline Exact convrot_of(const Exact& values, int64_t group) {
  if (group == 0) return values;
  Exact rotated(values.size());
  for (int64_t to = 0; to < group; ++to) {
    for (int64_t from = 0; from < group; ++from) {
      double entry = 1;
      for (int64_t digit = 1; digit < group; digit *= 4)
        entry *= (to / digit % 4) + (from / digit % 4) == 3 ? -0.5 : 0.5;
      for (int64_t start = 0; start < std::ssize(values); start += group)
        rotated[start + to] += entry * values[start + from];
    }
  }
  return rotated;
}

/// Returns the model's own type, and each 8-bit type that the device has.
inline std::vector<DType> factor_types(Placement placement) {
  std::vector<DType> all{placement.dtype};
  for (const DType type : {DType::i8, DType::fp8}) {
    if (can_quantize(placement, type)) all.push_back(type);
  }
  return all;
}

inline Quantized as_factor(const Tensor& x, DType type) { return type == x.dtype() ? Quantized{x} : quantize(x, type); }

/// Dequantises a tensor: each value times its row's scale.
inline Exact meaning_of(const Quantized& x) {
  const Exact scales = values_of(x.scales);
  Exact values;
  for (const uint8_t byte : elements_of<uint8_t>(x.values)) {
    const double value = x.values.dtype() == DType::i8 ? static_cast<int8_t>(byte) : double{decode::from_e4m3(byte)};
    values.push_back(value * scales[values.size() / x.values.size(-1)]);
  }
  return values;
}

/// Expects each value to be `exact` rounded at its row's scale. `exact` may be off by `slack` times the row's peak.
inline void expect_rounded(const Quantized& result, const Exact& exact, double slack) {
  const bool is_int = result.values.dtype() == DType::i8;
  const int64_t width = result.values.size(-1);
  const std::vector<Exact> found = rows_of(meaning_of(result), width);
  const std::vector<Exact> rows = rows_of(exact, width);
  const Exact scales = values_of(result.scales);
  ASSERT_EQ(found.size(), rows.size());
  for (size_t row = 0; row < rows.size(); ++row) {
    const double peak = peak_of(rows[row]);
    for (int64_t i = 0; i < width; ++i) {
      const int exponent = std::max(std::ilogb(std::abs(found[row][i] / scales[row]) + 0x1p-20), -6);
      const double step = scales[row] * (is_int ? 1 : std::ldexp(0.125, exponent));
      ASSERT_NEAR(found[row][i], rows[row][i], (step / 2) + (slack * peak)) << "row " << row << ", column " << i;
    }
  }
}

}  // namespace upslope::test
