#include "upslope/nn/positions.h"

#include <cmath>
#include <vector>

#include "upslope/core/copy.h"

namespace upslope::nn {
namespace {

double angle(double position, int64_t index, int64_t count, double theta = 10'000) {
  return position * std::pow(theta, -static_cast<double>(index) / static_cast<double>(count));
}

/// Returns [count, width]: the cosine and sine of each of one axis's frequencies, at evenly spaced positions.
Tensor axis_table(int64_t count, int64_t first, int64_t step, int64_t width, double theta, Device& device) {
  std::vector<float> table;
  for (int64_t token = 0; token < count; ++token) {
    for (int64_t i = 0; i < width / 2; ++i) {
      const double turn = angle(static_cast<double>(first + (token * step)), i, width / 2, theta);
      table.insert(table.end(), {static_cast<float>(std::cos(turn)), static_cast<float>(std::sin(turn))});
    }
  }
  return Tensor::from_host(table, {count, width}, device);
}

}  // namespace

Tensor sinusoidal_embedding(std::span<const float> values, int64_t width, Device& device) {
  const int64_t half = width / 2;
  std::vector<float> table(values.size() * width);
  for (size_t row = 0; row < values.size(); ++row) {
    for (int64_t i = 0; i < half; ++i) {
      table[(row * width) + i] = static_cast<float>(std::cos(angle(values[row], i, half)));
      table[(row * width) + half + i] = static_cast<float>(std::sin(angle(values[row], i, half)));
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
