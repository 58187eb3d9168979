#include "upslope/nn/positions.h"

#include <cmath>
#include <vector>

#include "upslope/core/copy.h"

namespace upslope::nn {
namespace {

std::vector<double> frequencies(int64_t count, double theta = 10'000) {
  std::vector<double> all(count);
  for (int64_t i = 0; i < count; ++i) all[i] = std::pow(theta, -static_cast<double>(i) / static_cast<double>(count));
  return all;
}

/// Returns [count, width]: the cosine and sine of each of one axis's frequencies, at evenly spaced positions.
Tensor axis_table(int64_t count, int64_t first, int64_t step, int64_t width, double theta, Device& device) {
  const std::vector<double> all = frequencies(width / 2, theta);
  std::vector<float> table;
  for (int64_t token = 0; token < count; ++token) {
    for (const double frequency : all) {
      const double turn = static_cast<double>(first + (token * step)) * frequency;
      table.insert(table.end(), {static_cast<float>(std::cos(turn)), static_cast<float>(std::sin(turn))});
    }
  }
  return Tensor::from_host(table, {count, width}, device);
}

}  // namespace

Tensor sinusoidal_embedding(std::span<const float> values, int64_t width, Device& device) {
  const int64_t half = width / 2;
  const std::vector<double> all = frequencies(half);
  std::vector<float> table(values.size() * width);
  for (size_t row = 0; row < values.size(); ++row) {
    for (int64_t i = 0; i < half; ++i) {
      table[(row * width) + i] = static_cast<float>(std::cos(values[row] * all[i]));
      table[(row * width) + half + i] = static_cast<float>(std::sin(values[row] * all[i]));
    }
  }
  return Tensor::from_host(table, {std::ssize(values), width}, device);
}

Tensor Rope::grid(const Shape& sizes, Device& device, const Position& origin) const {
  std::vector<Tensor> axes;
  for (int axis = 0; axis < sizes.rank(); ++axis) {
    Shape along;
    for (int other = 0; other < sizes.rank(); ++other) along.push_back(other == axis ? sizes[axis] : 1);
    along.push_back(widths[axis]);
    Shape everywhere = sizes;
    everywhere.push_back(widths[axis]);
    const Tensor table = axis_table(sizes[axis], origin.empty() ? 0 : origin[axis], 1, widths[axis], theta, device);
    axes.push_back(table.reshape(along).expand(everywhere));
  }
  return concatenate(axes, -1).flatten(0, -2).unflatten(1, {-1, 2});
}

Tensor Rope::line(int64_t count, const Position& first, const Position& step, Device& device) const {
  std::vector<Tensor> axes(first.size());
  for (int axis = 0; axis < widths.rank(); ++axis)
    axes[axis] = axis_table(count, first[axis], step[axis], widths[axis], theta, device);
  return concatenate(axes, -1).unflatten(1, {-1, 2});
}

}  // namespace upslope::nn
