#include "upslope/models/encoders/qwen/torchvision_resize.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace upslope::qwen {
namespace {

/// The 16-bit weights with which each pixel along an axis is made from consecutive pixels of the input.
struct AxisFilter {
  std::vector<int64_t> firsts;
  std::vector<std::vector<int32_t>> weights;
  int fraction_bits = 0;

  AxisFilter(int64_t from, int64_t to) {
    const double step = static_cast<double>(from) / static_cast<double>(to);
    const double spread = std::max(step, 1.0);
    std::vector<std::vector<double>> exact(to);
    double largest = 0;
    for (int64_t i = 0; i < to; ++i) {
      const double centre = step * (static_cast<double>(i) + 0.5);
      firsts.push_back(std::max<int64_t>(std::llround(centre - (2 * spread)), 0));
      for (int64_t at = firsts[i]; at < std::min<int64_t>(std::llround(centre + (2 * spread)), from); ++at) {
        const double x = std::abs((static_cast<double>(at) - centre + 0.5) * (1 / spread));
        exact[i].push_back(x < 1 ? ((1.5 * x - 2.5) * x * x) + 1 : std::min(((-0.5 * x + 2.5) * x - 4) * x + 2, 0.0));
      }
      const double sum = std::accumulate(exact[i].begin(), exact[i].end(), 0.0);
      for (double& weight : exact[i]) {
        weight /= sum;
        largest = std::max(largest, weight);
      }
    }
    while (fraction_bits < 22 && std::lround(std::ldexp(largest, fraction_bits + 1)) <= INT16_MAX) ++fraction_bits;
    for (const std::vector<double>& row : exact) {
      std::vector<int32_t>& rounded = weights.emplace_back();
      for (const double weight : row)
        rounded.push_back(static_cast<int32_t>(std::lround(std::ldexp(weight, fraction_bits))));
    }
  }
};

/// Resizes each row to `length`, and transposes the result, so that two calls resize both axes.
Picture resize_rows_and_transpose(const Picture& picture, int64_t length) {
  const AxisFilter filter(picture.width, length);
  Picture result{.height = length, .width = picture.height};
  result.pixels.resize(length * picture.height * 3);
  for (int64_t row = 0; row < picture.height; ++row) {
    for (int64_t at = 0; at < length * 3; ++at) {
      const int64_t column = at / 3;
      int64_t source = (((row * picture.width) + filter.firsts[column]) * 3) + (at % 3);
      int32_t sum = 1 << (filter.fraction_bits - 1);
      for (const int32_t weight : filter.weights[column]) {
        sum += weight * picture.pixels[source];
        source += 3;
      }
      result.pixels[(((column * picture.height) + row) * 3) + (at % 3)] =
          static_cast<uint8_t>(std::clamp(sum >> filter.fraction_bits, 0, 255));
    }
  }
  return result;
}

}  // namespace

Picture resize_as_torchvision(const Picture& picture, int64_t height, int64_t width) {
  if (height == picture.height && width == picture.width) return picture;
  return resize_rows_and_transpose(resize_rows_and_transpose(picture, width), height);
}

}  // namespace upslope::qwen
