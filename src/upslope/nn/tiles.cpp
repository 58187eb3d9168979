#include "upslope/nn/tiles.h"

#include <algorithm>

namespace upslope::nn {
namespace {

std::vector<int64_t> starts_along(int64_t length, int64_t side) {
  if (length <= side) return {0};
  const int64_t gaps = divide_up(length - side, std::max<int64_t>(side - divide_up(side, 4), 1));
  std::vector<int64_t> starts;
  for (int64_t i = 0; i <= gaps; ++i) starts.push_back(i * (length - side) / gaps);
  return starts;
}

/// Squared, so that the pixels at an edge, which saw padding, count for next to nothing.
float weight_at(int64_t position, int64_t length) {
  const auto distance = static_cast<float>(std::min(position + 1, length - position));
  return distance * distance;
}

}  // namespace

std::vector<Tile> cover(int64_t height, int64_t width, int64_t side) {
  std::vector<Tile> tiles;
  for (const int64_t top : starts_along(height, side)) {
    for (const int64_t left : starts_along(width, side)) {
      tiles.push_back({top, left, std::min(height, side), std::min(width, side)});
    }
  }
  return tiles;
}

Mosaic::Mosaic(const Shape& shape, int64_t scale)
    : shape_(shape), scale_(scale), sums_(shape.count()), weights_(shape[1] * shape[2]) {}

void Mosaic::add(const Tile& tile, int64_t frame, std::span<const float> values) {
  const int64_t height = tile.height * scale_;
  const int64_t width = tile.width * scale_;
  const int64_t channels = shape_[3];
  float* sums = &sums_[frame * weights_.size() * channels];
  for (int64_t y = 0; y < height; ++y) {
    const int64_t row = (((tile.top * scale_) + y) * shape_[2]) + (tile.left * scale_);
    for (int64_t x = 0; x < width; ++x) {
      const float weight = weight_at(y, height) * weight_at(x, width);
      if (frame == 0) weights_[row + x] += weight;
      for (int64_t c = 0; c < channels; ++c) {
        sums[((row + x) * channels) + c] += weight * values[(((y * width) + x) * channels) + c];
      }
    }
  }
}

std::vector<float> Mosaic::finish() {
  const int64_t channels = shape_[3];
  for (size_t pixel = 0; pixel < sums_.size() / channels; ++pixel) {
    for (int64_t c = 0; c < channels; ++c) sums_[(pixel * channels) + c] /= weights_[pixel % weights_.size()];
  }
  return std::move(sums_);
}

}  // namespace upslope::nn
