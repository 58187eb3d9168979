#pragma once

// Plain f64 statements, for the op tests' right answers.

#include <cmath>
#include <numbers>

#include "support/device_test.h"

namespace upslope::test {

/// Calls visit(index) in row-major order.
template <class Visit>
void for_each_index(const Shape& shape, const Visit& visit) {
  Shape index = shape;
  for (int64_t flat = 0; flat < shape.count(); ++flat) {
    int64_t rest = flat;
    for (int axis = shape.rank() - 1; axis >= 0; --axis) {
      index[axis] = rest % shape[axis];
      rest /= shape[axis];
    }
    visit(index);
  }
}

inline int64_t offset_of(const Shape& index, const Shape& shape) {
  int64_t offset = 0;
  for (int axis = 0; axis < shape.rank(); ++axis) offset = (offset * shape[axis]) + index[axis];
  return offset;
}

inline std::vector<Exact> rows_of(const Exact& values, int64_t width) {
  std::vector<Exact> rows;
  for (auto start = values.begin(); start != values.end(); start += width) rows.emplace_back(start, start + width);
  return rows;
}

inline double dot(const Exact& a, const Exact& b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += a[i] * b[i];
  return sum;
}

inline double activated(double x, Activation activation) {
  if (activation == Activation::silu) return x / (1 + std::exp(-x));
  if (activation == Activation::none) return x;
  if (activation == Activation::gelu) return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + (0.044715 * x * x * x))));
}

}  // namespace upslope::test
