#pragma once

// The ops' maths in plain f64 loops, which give the op tests their right answers.

#include <algorithm>
#include <cmath>
#include <numbers>

#include "support/device_test.h"
#include "upslope/core/copy.h"
#include "upslope/ops/linear.h"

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

inline Exact exact_linear(const Exact& x, const Shape& shape, const Exact& weight, const Tensor& bias,
                          const Epilogue& then) {
  const std::vector<Exact> filters = rows_of(weight, shape[-1]);
  const Exact offsets = values_of(bias);
  const Exact gates = values_of(then.gate);
  const Exact residuals = values_of(then.residual);
  Exact y;
  for (const Exact& row : rows_of(x, shape[-1])) {
    const size_t sample = y.size() / filters.size() / shape[-2];
    for (size_t out = 0; out < filters.size(); ++out) {
      const double value = activated(dot(row, filters[out]) + (bias ? offsets[out] : 0), then.activation);
      y.push_back((then.residual ? residuals[y.size()] : 0) +
                  (then.gate ? gates[(sample * filters.size()) + out] * value : value));
    }
  }
  return y;
}

/// Turns scores into their softmax, and gives their log-sum-exp.
inline double softmax_in_place(Exact& scores) {
  const double peak = std::ranges::max(scores);
  double total = 0;
  for (double& score : scores) total += score = std::exp(score - peak);
  for (double& score : scores) score /= total;
  return peak + std::log(total);
}

/// The elements of an integer or 8-bit tensor.
template <class T>
std::vector<T> elements_of(const Tensor& x) {
  std::vector<T> elements(x.count());
  x.device().stream().download(elements.data(), contiguous(x).data(), x.bytes());
  return elements;
}

}  // namespace upslope::test
