// Resizing is a separable convolution. To match Pillow, it uses fixed-point weights and rounds to bytes after each
// axis.

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "upslope/core/error.h"
#include "upslope/io/media/picture.h"

namespace upslope {
namespace {

constexpr int fraction_bits = 22;

/// Keys' cubic convolution kernel, with a = -1/2.
double cubic(double offset) {
  const double x = std::abs(offset);
  if (x < 1) return ((1.5 * x - 2.5) * x * x) + 1;
  return x < 2 ? -0.5 * (((x - 5) * x + 8) * x - 4) : 0;
}

double sinc(double x) { return x == 0 ? 1 : std::sin(x * std::numbers::pi) / (x * std::numbers::pi); }

double lanczos(double offset) { return std::abs(offset) < 3 ? sinc(offset) * sinc(offset / 3) : 0; }

/// The weights of the consecutive input pixels that make one output pixel.
struct Taps {
  int64_t first;
  std::vector<int32_t> weights;
};

Taps taps_for(int64_t index, int64_t from, int64_t to, Resampling resampling) {
  const bool is_cubic = resampling == Resampling::bicubic;
  const double scale = static_cast<double>(from) / static_cast<double>(to);
  const double spread = std::max(scale, 1.0);  // Downscaling widens the kernel, which prevents aliasing.
  const double reach = (is_cubic ? 2 : 3) * spread;
  const double centre = (static_cast<double>(index) + 0.5) * scale;
  const auto pixel_at = [&](double x) { return std::clamp(static_cast<int64_t>(std::floor(x + 0.5)), {}, from); };

  Taps taps{.first = pixel_at(centre - reach), .weights = {}};
  std::vector<double> exact;
  for (int64_t i = taps.first; i < pixel_at(centre + reach); ++i) {
    const double offset = (static_cast<double>(i) - centre + 0.5) * (1 / spread);
    exact.push_back(is_cubic ? cubic(offset) : lanczos(offset));
  }
  const double sum = std::accumulate(exact.begin(), exact.end(), 0.0);
  for (const double weight : exact) {
    taps.weights.push_back(static_cast<int32_t>(std::lround(weight / sum * (1 << fraction_bits))));
  }
  return taps;
}

/// Resamples the middle axis, from [outer, from, inner] to [outer, to, inner].
std::vector<uint8_t> resample(const std::vector<uint8_t>& values, int64_t from, int64_t to, int64_t inner,
                              Resampling resampling) {
  const int64_t outer = std::ssize(values) / (from * inner);
  std::vector<Taps> all_taps;
  all_taps.reserve(to);
  for (int64_t i = 0; i < to; ++i) all_taps.push_back(taps_for(i, from, to, resampling));

  std::vector<uint8_t> result(outer * to * inner);
  std::vector<int32_t> sums(inner);
  auto out = result.begin();
  for (int64_t line = 0; line < outer; ++line) {
    for (const Taps& taps : all_taps) {
      std::ranges::fill(sums, 1 << (fraction_bits - 1));
      const uint8_t* in = &values[((line * from) + taps.first) * inner];
      for (const int32_t weight : taps.weights) {
        for (int32_t& sum : sums) sum += weight * *in++;
      }
      for (const int32_t sum : sums) *out++ = static_cast<uint8_t>(std::clamp(sum >> fraction_bits, 0, 255));
    }
  }
  return result;
}

Picture with_width(const Picture& picture, int64_t width, Resampling resampling) {
  return {picture.height, width, resample(picture.pixels, picture.width, width, 3, resampling),
          resample(picture.alpha, picture.width, width, 1, resampling)};
}

Picture with_height(const Picture& picture, int64_t height, Resampling resampling) {
  return {height, picture.width, resample(picture.pixels, picture.height, height, picture.width * 3, resampling),
          resample(picture.alpha, picture.height, height, picture.width, resampling)};
}

Picture with_size(const Picture& picture, int64_t height, int64_t width, Resampling resampling) {
  // The order of the axes affects the rounding. This is Pillow 13's order; older versions mostly resize the width
  // first.
  const bool height_first = picture.height - height > std::max<int64_t>(2 * (picture.width - width), 0);
  if (height_first) return with_width(with_height(picture, height, resampling), width, resampling);
  return with_height(with_width(picture, width, resampling), height, resampling);
}

Picture premultiplied(Picture picture) {
  for (size_t i = 0; i < picture.pixels.size(); ++i) {
    picture.pixels[i] = static_cast<uint8_t>(((picture.pixels[i] * picture.alpha[i / 3]) + 127) / 255);
  }
  return picture;
}

Picture unpremultiplied(Picture picture) {
  for (size_t i = 0; i < picture.pixels.size(); ++i) {
    const int alpha = picture.alpha[i / 3];
    if (alpha > 0) picture.pixels[i] = static_cast<uint8_t>(std::min(255 * picture.pixels[i] / alpha, 255));
  }
  return picture;
}

}  // namespace

Picture resize(const Picture& picture, int64_t height, int64_t width, Resampling resampling) {
  require(std::min({picture.height, picture.width, height, width}) > 0 &&
              std::ssize(picture.pixels) == picture.height * picture.width * 3,
          "resize: {} bytes of {}x{} pixels cannot become {}x{}", picture.pixels.size(), picture.width, picture.height,
          width, height);
  if (height == picture.height && width == picture.width) return picture;
  if (picture.alpha.empty()) return with_size(picture, height, width, resampling);
  // The colours are weighted by their alpha, so that those of transparent pixels do not bleed into the edges.
  return unpremultiplied(with_size(premultiplied(picture), height, width, resampling));
}

Picture centre_crop(const Picture& picture, int64_t height, int64_t width) {
  require(height > 0 && height <= picture.height && width > 0 && width <= picture.width,
          "centre_crop: {}x{} pixels have no part of {}x{}", picture.width, picture.height, width, height);
  const auto middle_of = [&](const std::vector<uint8_t>& plane, int64_t channels) {
    std::vector<uint8_t> part;
    for (int64_t y = 0; y < height && !plane.empty(); ++y) {
      const int64_t start = ((y + ((picture.height - height) / 2)) * picture.width) + ((picture.width - width) / 2);
      part.insert(part.end(), plane.begin() + (channels * start), plane.begin() + (channels * (start + width)));
    }
    return part;
  };
  return {height, width, middle_of(picture.pixels, 3), middle_of(picture.alpha, 1)};
}

}  // namespace upslope
