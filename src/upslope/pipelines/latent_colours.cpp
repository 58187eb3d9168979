#include "upslope/pipelines/latent_colours.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "upslope/core/copy.h"

namespace upslope {
namespace {

constexpr int64_t swatch_side = 3;  // in cells
constexpr int64_t swatch_rows = 8;
constexpr float swatch_depth = 0.7F;  // in the latents' standard deviations

/// Walsh functions: over all swatches each is orthogonal to the others and to a constant, so a fit is only sums.
float swatch_sign(int64_t swatch, int64_t channel) {
  return std::popcount(static_cast<uint64_t>(swatch & (channel + 1))) % 2 == 0 ? 1 : -1;
}

}  // namespace

LatentColours::LatentColours(const Decoder& decoder, int64_t channels, Device& device)
    : slopes_(static_cast<size_t>(channels)) {
  const auto swatches = std::max<int64_t>(static_cast<int64_t>(std::bit_ceil<uint64_t>(channels + 1)), 32);
  const int64_t columns = swatches / swatch_rows;
  const Shape shape{1, channels, 1, swatch_rows * swatch_side, columns * swatch_side};
  const auto swatch_at = [&](int64_t pixel, int64_t width) {
    const int64_t side = width / columns;
    return (pixel / width / side * columns) + (pixel % width / side);
  };
  const int64_t cells = shape[3] * shape[4];
  std::vector<float> chart(static_cast<size_t>(shape.count()));
  for (int64_t i = 0; i < shape.count(); ++i) {
    chart[i] = swatch_depth * swatch_sign(swatch_at(i % cells, shape[4]), i / cells);
  }

  LoneRank alone;
  decoder.decode(Tensor::from_host(chart, shape, device), alone, [&](const Tensor& frame) {
    const std::vector<float> pixels = frame.to_host();
    const auto count = static_cast<float>(frame.size(0) * frame.size(1));
    for (int64_t i = 0; i < std::ssize(pixels); ++i) {
      const int64_t swatch = swatch_at(i / 3, frame.size(1));
      const float share = pixels[i] / count;
      mean_[i % 3] += share;
      for (int64_t c = 0; c < channels; ++c) slopes_[c][i % 3] += share * swatch_sign(swatch, c) / swatch_depth;
    }
  });
}

Picture LatentColours::picture_of(const Tensor& latents) const {
  const std::vector<float> values = contiguous(latents.select(2, latents.size(2) / 2)).to_host();
  Picture picture{.height = latents.size(3), .width = latents.size(4)};
  const size_t cells = values.size() / slopes_.size();
  for (size_t i = 0; i < 3 * cells; ++i) {
    float level = mean_[i % 3];
    for (size_t c = 0; c < slopes_.size(); ++c) level += slopes_[c][i % 3] * values[(c * cells) + (i / 3)];
    picture.pixels.push_back(static_cast<uint8_t>(std::lround(255 * std::clamp(level, 0.0F, 1.0F))));
  }
  return picture;
}

}  // namespace upslope
