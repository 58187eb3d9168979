#include "upslope/models/vae/decoder.h"

#include "upslope/core/copy.h"
#include "upslope/models/vae/level.h"
#include "upslope/nn/linear.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/layer_scope.h"

// Throughout, x is [1, 1, height, width, channels].

namespace upslope::vae {
namespace {

std::vector<Level> make_levels(const KlConfig& c, const nn::Parameters& decoder) {
  const nn::Parameters blocks = decoder / "up_blocks";
  const int64_t count = std::ssize(c.decoder_widths);
  std::vector<Level> levels(c.decoder_widths.size());
  int64_t width = c.decoder_widths.back();
  for (int64_t i = 0; i < count; ++i) {
    if (i > 0) levels[i].upsampler.emplace(blocks / (i - 1) / "upsamplers.0.conv", width, width, 3);
    const int64_t out = c.decoder_widths.rbegin()[i];
    for (int64_t block = 0; block <= c.residual_blocks; ++block) {
      levels[i].layers.push_back(
          residual_block(blocks / i / "resnets" / block, std::exchange(width, out), out, c.groups));
    }
  }
  levels.back().layers.push_back(output_layer(decoder, width, 3, c.groups));
  for (int64_t i = count - 1, later = 0; i >= 0; --i) {
    const int64_t convolutions = (2 * (c.residual_blocks + 1)) + (i > 0 ? 1 : 0) + (i + 1 == count ? 1 : 0);
    levels[i].halo = divide_up(convolutions, levels[i].scale());
    levels[i].later_halo = divide_up(later, levels[i].scale());
    later = levels[i].halo + levels[i].later_halo;
  }
  return levels;
}

class ImageDecoder final : public Decoder {
 public:
  ImageDecoder(const KlConfig& c, const nn::Parameters& vae, LatentNorm norm)
      : norm_(std::move(norm)), dtype_(vae.dtype()), clamps_(c.clamps), levels_(make_levels(c, vae / "decoder")) {
    const nn::Parameters decoder = vae / "decoder";
    if (c.use_post_quant_conv) {
      middle_.push_back(plain_layer(
          nn::Linear(vae / "post_quant_conv", {.in = c.latent_channels, .out = c.latent_channels, .kernel = {1, 1}})));
    }
    const int64_t width = c.decoder_widths.back();
    middle_.push_back(plain_layer(nn::Convolution2d(decoder / "conv_in", c.latent_channels, width, 3)));
    for (const Layer& layer : middle_block(decoder, width, c)) middle_.push_back(layer);
  }

  void decode(const Tensor& latents, Communicator& group, const Strips& strips,
              const OnFrame& on_frame) const override {
    Tensor x = cast(norm_.denormalised(latents), dtype_);
    for (int64_t i = 0; i < std::ssize(middle_); ++i) {
      x = in_layer("mid_block", i, [&] { return middle_[i](x, normalise_whole); });
    }
    nn::Strip rank = nn::Strip(x.size(2)).part(group.rank(), group.size());
    for (int64_t i = 0; i < std::ssize(levels_); ++i) {
      const Level& level = levels_[i];
      // Each level before the last has a quarter of the next one's pixels, in up to twice the channels.
      const int64_t count = divide_up(strips.count, int64_t{1} << (std::ssize(levels_) - 1 - i));
      x = in_layer("up_blocks", i, [&] {
        return count == 1 ? level.at_once(std::move(x), rank, group) : level.in_strips(x, rank, group, count);
      });
      rank.crop(level.later_halo);
      rank = rank.scaled(level.scale());
    }
    const Tensor pixels = affine(cast(x, DType::f32), 0.5F, 0.5F);
    on_frame((clamps_ ? clamp(pixels, 0, 1) : pixels).flatten(0, 2));
  }

 private:
  LatentNorm norm_;
  DType dtype_;
  bool clamps_;
  std::vector<Layer> middle_;  // These layers come before the levels, and run on the whole picture.
  std::vector<Level> levels_;
};

}  // namespace

std::unique_ptr<Decoder> load_decoder(const KlConfig& config, const nn::Parameters& vae, const LatentNorm& norm) {
  return std::make_unique<ImageDecoder>(config, vae, norm);
}

}  // namespace upslope::vae
