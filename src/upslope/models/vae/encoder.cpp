#include "upslope/models/vae/encoder.h"

#include <algorithm>
#include <utility>

#include "upslope/nn/linear.h"

namespace upslope::vae {

ImageEncoder::ImageEncoder(const KlConfig& config, const nn::Parameters& vae) : levels_(config.encoder_widths.size()) {
  const nn::Parameters encoder = vae / "encoder";
  int64_t width = config.encoder_widths.front();
  levels_.front().layers.push_back(plain_layer(nn::Convolution2d(encoder / "conv_in", 3, width, 3)));
  for (int64_t i = 0; i < std::ssize(levels_); ++i) {
    Level& level = levels_[i];
    const nn::Parameters block = encoder / "down_blocks" / i;
    const int64_t out = config.encoder_widths[i];
    for (int64_t j = 0; j < config.residual_blocks; ++j) {
      level.layers.push_back(residual_block(block / "resnets" / j, std::exchange(width, out), out, config.groups));
    }
    if (i + 1 < std::ssize(levels_)) level.downsampler.emplace(block / "downsamplers.0.conv", out, out, 3);
    const int64_t convolutions = (2 * config.residual_blocks) + (i == 0 ? 1 : 0) + (level.downsampler ? 1 : 0);
    level.halo = divide_up(convolutions, level.input_scale());
  }
  const int64_t moments = 2 * config.latent_channels;
  middle_ = middle_block(encoder, width, config);
  middle_.push_back(output_layer(encoder, width, moments, config.groups));
  if (config.use_quant_conv) {
    middle_.push_back(plain_layer(nn::Linear(vae / "quant_conv", {.in = moments, .out = moments, .kernel = {1, 1}})));
  }
}

Tensor ImageEncoder::operator()(Tensor x, int64_t strips) const {
  LocalCommunicator alone;
  for (int64_t i = 0; i < std::ssize(levels_); ++i) {
    const Level& level = levels_[i];
    const nn::Strip whole(x.size(2) / level.input_scale());
    // Each level after the first has a quarter of the pixels of the one before, in up to twice the channels.
    const int64_t count = std::min(divide_up(strips, int64_t{1} << i), whole.own().count);
    x = in_layer("down_blocks", i, [&] {
      return count == 1 ? level.at_once(std::move(x), whole, alone) : level.in_strips(x, whole, alone, count);
    });
  }
  for (int64_t i = 0; i < std::ssize(middle_); ++i) {
    x = in_layer("mid_block", i, [&] { return middle_[i](x, normalise_whole); });
  }
  return x;
}

}  // namespace upslope::vae
