#include "upslope/models/vae/causal/decoder.h"

#include "upslope/core/copy.h"
#include "upslope/models/vae/causal/layers.h"
#include "upslope/models/vae/latent_norm.h"
#include "upslope/nn/strip.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/layer_scope.h"

namespace upslope::vae::causal {
namespace {

using nn::FrameHistory;

/// Doubles the height and width. A temporal upsampler also doubles each frame after the clip's first.
class Upsampler {
 public:
  Upsampler(const nn::Parameters& parameters, int64_t in, int64_t out, bool doubles_time, int64_t taps)
      : out_(out), in_space_(parameters / "resample" / 1, in, out, 3) {
    if (doubles_time) in_time_.emplace(parameters / "time_conv", in, 2 * in, Shape{taps, 1, 1});
  }

  std::vector<Tensor> upsample_time(const Tensor& x, bool is_first, FrameHistory& history) const {
    if (!in_time_ || is_first) return {x};
    const Tensor pairs = (*in_time_)(x, history);
    if (x.device().traits().copies_views)
      return {pairs.unflatten(4, {2, -1}).permute({0, 1, 4, 2, 3, 5}).flatten(1, 2)};
    const auto [earlier, later] = pairs.chunk<2>(-1);
    return {earlier, later};
  }

  Tensor upsample_space(const Tensor& x, const Tensor& residual) const {
    return in_space_(nn::upsample_nearest_2x(x), residual);
  }

  /// Returns the level's shortcut for `count` output frames. The outputs of one input frame are indexed from the end,
  /// and `last` is the index of the last one that is wanted.
  Tensor shortcuts(const Tensor& input, int64_t last, int64_t count) const {
    const int64_t each = count / input.size(1);
    std::vector<Tensor> frames(count);
    for (int64_t i = 0; i < count; ++i)
      frames[i] = shortcut(input.narrow(1, i / each, 1), last + 1 - each + (i % each));
    return count == 1 ? frames[0] : concatenate(frames, 1);
  }

 private:
  /// Upsamples the level's input as diffusers' DupUp3D does: it repeats the channels, and spreads them over frames and
  /// pixels. `frame` is a negative index.
  Tensor shortcut(const Tensor& input, int64_t frame) const {
    const int64_t frames = in_time_ ? 2 : 1;
    const Tensor once = input.flatten(0, 2).unsqueeze(-1);
    const Tensor repeated = contiguous(once.expand(once.shape().with(-1, out_ * frames * 4 / input.size(-1))));
    const Tensor dealt = repeated.flatten(2, 3).unflatten(2, {out_, frames, 2, 2}).select(3, frames + frame);
    return contiguous(dealt.permute({0, 3, 1, 4, 2})).reshape({1, 1, 2 * input.size(2), 2 * input.size(3), out_});
  }

  int64_t out_;
  nn::Convolution2d in_space_;
  std::optional<nn::CausalConvolution> in_time_;
};

/// The layers at one resolution.
struct Level {
  std::vector<ResidualBlock> blocks;
  std::optional<Upsampler> upsampler;
};

std::vector<Level> make_levels(const VaeConfig& config, const nn::Parameters& parameters) {
  const int64_t count = std::ssize(config.dim_mult);
  std::vector<Level> levels(config.dim_mult.size());
  int64_t channels = config.decoder_dim * config.dim_mult.back();
  for (int64_t i = 0; i < count; ++i) {
    const int64_t out = config.decoder_dim * config.dim_mult[count - 1 - i];
    for (int64_t block = 0; block <= config.residual_blocks; ++block) {
      levels[i].blocks.emplace_back(parameters / i / "resnets" / block, block == 0 ? channels : out, out,
                                    config.time_kernel);
    }
    channels = config.is_residual ? out : out / 2;
    if (i + 1 == count) break;
    levels[i].upsampler.emplace(parameters / i / (config.is_residual ? "upsampler" : "upsamplers.0"), out, channels,
                                config.halves_time[count - 2 - i], config.time_kernel);
  }
  return levels;
}

/// Returns the halo that a level with this many convolutions needs, if `doublings` upsampled levels follow it. Each
/// upsampler adds one convolution, and so does conv_out.
int64_t halo_for(int64_t convolutions, int64_t doublings) {
  return convolutions + (doublings == 0 ? 1 : divide_up(1 + halo_for(convolutions, doublings - 1), 2));
}

class VideoDecoder final : public Decoder {
 public:
  VideoDecoder(const VaeConfig& c, const nn::Parameters& vae, const nn::Parameters& decoder, int64_t widest)
      : config_(c),
        dtype_(vae.dtype()),
        norm_(c.latents_mean, c.latents_std, vae.device()),
        post_quant_conv_(vae / "post_quant_conv",
                         {.in = c.latent_channels, .out = c.latent_channels, .kernel = {1, 1, 1}}),
        input_(decoder / "conv_in", c.latent_channels, widest, {c.time_kernel, 3, 3}),
        middle_(decoder / "mid_block", widest, c.time_kernel),
        levels_(make_levels(c, decoder / "up_blocks")),
        output_(decoder / "norm_out", decoder / "conv_out", c.decoder_dim * c.dim_mult.front(), c.patch_channels(),
                c.time_kernel) {}

  void decode(const Tensor& latents, Communicator& group, const Strips& strips,
              const OnFrame& on_frame) const override {
    const nn::Strip own = nn::Strip(latents.size(3)).part(group.rank(), group.size());
    nn::StripJoiner joiner;
    for (int64_t i = 0; i < strips.count; ++i) {
      decode_strip(latents, own.part(i, strips.count), [&](const Tensor& rows) {
        const Tensor frame = joiner.add(rows, i, strips.count);
        frame ? on_frame(frame) : strips.on_unfinished_frame();
      });
    }
  }

 private:
  // The middle block attends to the whole frame. It is small, so each strip runs it again.
  void decode_strip(const Tensor& latents, const nn::Strip& strip, const OnFrame& on_rows) const {
    FrameHistory history(latents.size(2));
    for (int64_t t = 0; t < latents.size(2); ++t) {
      const Tensor latent = norm_.denormalised(latents.narrow(2, t, 1));
      Tensor x = in_layer("mid_block",
                          [&] { return middle_(input_(post_quant_conv_(cast(latent, dtype_)), history), history); });
      run_levels_from(0, std::move(x), strip, t == 0, history, on_rows);
    }
  }

  void run_levels_from(int64_t index, Tensor x, nn::Strip strip, bool is_first, FrameHistory& history,
                       const OnFrame& on_frame) const {
    const std::vector<ResidualBlock>& blocks = levels_[index].blocks;
    const std::optional<Upsampler>& upsampler = levels_[index].upsampler;
    x = strip.crop(x, halo_for(2 * std::ssize(blocks), std::ssize(levels_) - 1 - index));
    const Tensor input = config_.is_residual && upsampler ? x : Tensor();
    in_layer("up_blocks", index, [&] {
      for (const ResidualBlock& block : blocks) x = block(x, history);
    });
    if (!upsampler) {
      const Tensor rows = strip.own_rows(in_layer("conv_out", [&] { return output_(x, history); }));
      for (int64_t i = 0; i < rows.size(1); ++i) on_frame(pixels_of(rows.narrow(1, i, 1)));
      return;
    }
    const std::vector<Tensor> frames =
        in_layer("time_upsamplers", index, [&] { return upsampler->upsample_time(x, is_first, history); });
    for (int64_t i = -std::ssize(frames); i < 0; ++i) {
      Tensor larger = in_layer("upsamplers", index, [&] {
        const Tensor& some = frames.end()[i];
        return upsampler->upsample_space(some, input ? upsampler->shortcuts(input, i, some.size(1)) : input);
      });
      run_levels_from(index + 1, std::move(larger), strip.scaled(2), is_first, history, on_frame);
    }
  }

  /// Unpatchifies a frame. The channels hold each colour's patch, column by column.
  Tensor pixels_of(const Tensor& x) const {
    const Tensor patches =
        x.flatten(0, 2).unflatten(2, {config_.channels, config_.patch, config_.patch}).permute({0, 4, 1, 3, 2});
    return clamp(affine(cast(patches, DType::f32), 0.5F, 0.5F), 0, 1).flatten(2, 3).flatten(0, 1);
  }

  VaeConfig config_;
  DType dtype_;
  LatentNorm norm_;
  nn::Linear post_quant_conv_;
  nn::CausalConvolution input_;
  MiddleBlock middle_;
  std::vector<Level> levels_;
  NormedConvolution output_;
};

}  // namespace

std::unique_ptr<Decoder> load_decoder(const VaeConfig& config, WeightSource& weights, Placement placement) {
  const nn::Parameters vae(weights, placement);
  auto decoder =
      std::make_unique<VideoDecoder>(config, vae, vae / "decoder", config.decoder_dim * config.dim_mult.back());
  weights.require_all_taken(std::array<std::string_view, 2>{"encoder.", "quant_conv."});
  return decoder;
}

}  // namespace upslope::vae::causal
