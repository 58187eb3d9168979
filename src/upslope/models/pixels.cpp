#include "upslope/models/pixels.h"

#include <algorithm>
#include <cmath>

namespace upslope {
namespace {

/// The two input pixels that an output pixel lies between, along one axis.
struct Neighbours {
  int64_t before;
  int64_t after;
  float weight;  // This is the share of the one after.
};

Neighbours neighbours_of(int64_t index, int64_t from, int64_t to) {
  const float scale = static_cast<float>(from) / static_cast<float>(to);
  const float place = std::max((scale * (static_cast<float>(index) + 0.5F)) - 0.5F, 0.0F);
  const int64_t before = std::min(static_cast<int64_t>(place), from - 1);
  return {before, std::min(before + 1, from - 1), place - static_cast<float>(before)};
}

}  // namespace

std::vector<float> pixel_values(const Picture& picture, int64_t channels) {
  const auto normalised = [](float value) { return (value / 127.5F) - 1; };
  std::vector<float> values(picture.height * picture.width * channels, 1);
  for (int64_t i = 0; i < picture.height * picture.width; ++i) {
    std::ranges::transform(std::span(picture.pixels).subspan(i * 3, 3), &values[i * channels], normalised);
    if (channels == 4 && !picture.alpha.empty()) values[(i * 4) + 3] = normalised(picture.alpha[i]);
  }
  return values;
}

Frames frames_of(std::span<const Picture> pictures, ImageSize size, int64_t channels) {
  // A VAE that works in strips reads each frame once for each strip.
  const auto resized = std::make_shared<std::vector<Picture>>(pictures.size());
  return {std::ssize(pictures), size.height, size.width, [=](int64_t index) {
            Picture& frame = (*resized)[index];
            if (frame.pixels.empty()) frame = resize(pictures[index], size.height, size.width, Resampling::lanczos);
            return pixel_values(frame, channels);
          }};
}

std::vector<float> binary_mask(const Picture& mask, ImageSize size) {
  const std::vector<uint8_t> rgb = resize(mask, size.height, size.width, Resampling::lanczos).pixels;
  std::vector<float> values(rgb.size() / 3);
  for (size_t i = 0; i < values.size(); ++i) {
    // This is ITU-R BT.601's luma, in Pillow's fixed point.
    const int grey = ((19595 * rgb[3 * i]) + (38470 * rgb[(3 * i) + 1]) + (7471 * rgb[(3 * i) + 2]) + 0x8000) >> 16;
    values[i] = grey >= 128 ? 1 : 0;
  }
  return values;
}

std::vector<float> interpolate_nearest(std::span<const float> values, ImageSize from, ImageSize to) {
  const int64_t channels = std::ssize(values) / (from.height * from.width);
  std::vector<float> result;
  for (int64_t y = 0; y < to.height; ++y) {
    for (int64_t x = 0; x < to.width; ++x) {
      const int64_t pixel = (y * from.height / to.height * from.width) + (x * from.width / to.width);
      std::ranges::copy(values.subspan(pixel * channels, channels), std::back_inserter(result));
    }
  }
  return result;
}

std::vector<float> interpolate_bilinear(std::span<const float> values, ImageSize from, ImageSize to) {
  const int64_t channels = std::ssize(values) / (from.height * from.width);
  std::vector<float> result;
  for (int64_t y = 0; y < to.height; ++y) {
    const Neighbours rows = neighbours_of(y, from.height, to.height);
    for (int64_t x = 0; x < to.width; ++x) {
      const Neighbours columns = neighbours_of(x, from.width, to.width);
      const auto along = [&](int64_t row, int64_t channel) {
        const auto at = [&](int64_t column) { return values[(((row * from.width) + column) * channels) + channel]; };
        return std::lerp(at(columns.before), at(columns.after), columns.weight);
      };
      for (int64_t c = 0; c < channels; ++c) {
        result.push_back(std::lerp(along(rows.before, c), along(rows.after, c), rows.weight));
      }
    }
  }
  return result;
}

}  // namespace upslope
