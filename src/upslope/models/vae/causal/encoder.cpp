#include "upslope/models/vae/causal/encoder.h"

#include <algorithm>

#include "upslope/core/copy.h"
#include "upslope/core/error.h"
#include "upslope/models/encoders/resident_layers.h"
#include "upslope/models/vae/causal/layers.h"
#include "upslope/models/vae/encoding.h"
#include "upslope/models/vae/latent_norm.h"
#include "upslope/nn/strip.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/reduce.h"

namespace upslope::vae::causal {
namespace {

/// The causal encoder's state between the frames of one clip.
struct CausalState {
  nn::FrameHistory history;
  std::vector<int64_t> frames_seen;  // Each level counts the frames that it has taken.
  std::vector<Tensor> last_input;
};

/// Downsamples as diffusers' AvgDown3D does: it folds frames and pixels into the channels, and averages groups of
/// those. An absent frame counts as zeros.
Tensor folded_mean(std::span<const Tensor> frames, int64_t side, int64_t out) {
  const Shape& shape = frames.back().shape();
  const Tensor folded =
      zeros({{shape[2] / side, shape[3] / side, shape[4], std::ssize(frames), side, side}, DType::f32},
            frames.back().device());
  for (int64_t i = 0; i < std::ssize(frames); ++i) {
    if (!frames[i]) continue;
    const Tensor cut = frames[i].flatten(0, 2).unflatten(1, {-1, side}).unflatten(0, {-1, side});
    copy(cut.permute({0, 2, 4, 1, 3}), folded.select(3, i));
  }
  return cast(row_mean(folded.flatten(2, 5).unflatten(2, {out, -1})), frames.back().dtype())
      .reshape({1, 1, folded.size(0), folded.size(1), out});
}

/// The layers at one resolution.
struct DownLevel {
  std::vector<ResidualBlock> blocks;
  std::optional<nn::Convolution2d> in_space;
  std::optional<nn::CausalConvolution> in_time;
};

// A residual VAE has an entry for each level, and any other numbers all layers in one list.
std::vector<DownLevel> make_down_levels(const VaeConfig& config, const nn::Parameters& parameters) {
  std::vector<DownLevel> levels(config.dim_mult.size());
  int64_t channels = config.encoder_dim;
  int64_t listed = 0;
  for (int64_t i = 0; i < std::ssize(levels); ++i) {
    const auto place = [&](const std::string& name) {
      return config.is_residual ? parameters / i / name : parameters / listed++;
    };
    const int64_t out = config.encoder_dim * config.dim_mult[i];
    for (int64_t block = 0; block < config.residual_blocks; ++block) {
      levels[i].blocks.emplace_back(place("resnets." + std::to_string(block)), std::exchange(channels, out), out,
                                    config.time_kernel);
    }
    if (i + 1 == std::ssize(levels)) break;
    const nn::Parameters downsampler = place("downsampler");
    levels[i].in_space.emplace(downsampler / "resample" / 1, out, out, 3);
    if (config.halves_time[i])
      levels[i].in_time.emplace(downsampler / "time_conv", out, out, Shape{config.time_kernel, 1, 1});
  }
  return levels;
}

class Encoder {
 public:
  Encoder(const VaeConfig& c, const nn::Parameters& vae, const nn::Parameters& encoder, int64_t widest)
      : config_(c),
        input_(encoder / "conv_in", c.patch_channels(), c.encoder_dim, {c.time_kernel, 3, 3}),
        levels_(make_down_levels(c, encoder / "down_blocks")),
        middle_(encoder / "mid_block", widest, c.time_kernel),
        output_(encoder / "norm_out", encoder / "conv_out", widest, 2 * c.latent_channels, c.time_kernel),
        quant_conv_(vae / "quant_conv",
                    {.in = 2 * c.latent_channels, .out = 2 * c.latent_channels, .kernel = {1, 1, 1}}) {}

  CausalState start(int64_t frames) const {
    return {nn::FrameHistory(frames), std::vector<int64_t>(levels_.size()), std::vector<Tensor>(levels_.size())};
  }

  /// Returns how many rows of latents at a strip's edge downsample() gets wrong, for lack of their neighbours.
  int64_t halo() const {
    int64_t spoiled = 1;
    for (size_t i = 1; i < levels_.size(); ++i) spoiled = ((spoiled + (2 * config_.residual_blocks)) / 2) + 1;
    return spoiled;
  }

  /// Downsamples the next frame [height, width, channels] to the latents' resolution. The result is absent while a
  /// temporal downsampler waits for another frame.
  Tensor downsample(const Tensor& pixels, CausalState& state) const {
    const int64_t side = config_.patch;
    const Tensor patches = pixels.unflatten(1, {-1, side}).unflatten(0, {-1, side}).permute({0, 2, 4, 3, 1});
    Tensor x = input_(patches.flatten(2, 4).unsqueeze(0).unsqueeze(0), state.history);
    for (size_t i = 0; x && i + 1 < levels_.size(); ++i) x = run_level(i, std::move(x), state);
    return x;
  }

  /// Returns a latent frame's mean and log-variance, given all rows of downsample()'s result.
  Tensor finish(const Tensor& downsampled, CausalState& state) const {
    const Tensor x = run_level(levels_.size() - 1, downsampled, state);
    return quant_conv_(output_(middle_(x, state.history), state.history));
  }

 private:
  /// Runs one level. A level that halves time passes on the first frame, and then one frame for every two.
  Tensor run_level(size_t index, Tensor x, CausalState& state) const {
    const auto& [blocks, in_space, in_time] = levels_[index];
    const Tensor input = config_.is_residual ? x : Tensor();
    const int64_t frame = state.frames_seen[index]++;
    const bool waits = in_time && frame % 2 == 1;
    const std::array inputs{std::exchange(state.last_input[index], waits ? input : Tensor()), input};
    for (const ResidualBlock& block : blocks) x = block(x, state.history);
    if (in_space) x = in_space->downsample_2x(x);
    if (in_time && (frame == 0 || waits)) {
      in_time->remember(x, state.history);
      if (waits) return {};
    } else if (in_time) {
      x = (*in_time)(x, state.history);
    }
    return input ? x + folded_mean(std::span(inputs).last(in_time ? 2 : 1), in_space ? 2 : 1, x.size(-1)) : x;
  }

  VaeConfig config_;
  nn::CausalConvolution input_;
  std::vector<DownLevel> levels_;
  MiddleBlock middle_;
  NormedConvolution output_;
  nn::Linear quant_conv_;
};

}  // namespace

Posterior encode_clip(const VaeConfig& config, WeightSource& weights, const Frames& frames,
                      const EncodeContext& context) {
  const int64_t scale = config.spatial_scale();
  require_encodable(frames, scale, weights);
  require_input(frames.count == 1 || config.time_kernel > 1, "this model's VAE takes one picture, not {} frames",
                frames.count);
  const nn::Parameters vae(weights, context.placement);
  const auto loaded = encoder_layer(
      context, vae, [&] { return Encoder(config, vae, vae / "encoder", config.encoder_dim * config.dim_mult.back()); });
  const Encoder& encoder = *loaded;
  weights.require_all_taken(std::array<std::string_view, 2>{"decoder.", "post_quant_conv."});

  const nn::Strip whole(frames.height / scale);
  const int64_t strips = std::min(context.strips, whole.own().count);
  nn::StripJoiner joiner;
  CausalState clip_state = encoder.start(frames.count);
  std::vector<Tensor> moments;
  for (int64_t i = 0; i < strips; ++i) {
    nn::Strip strip = whole.part(i, strips);
    const Range rows = strip.widened(encoder.halo()).scaled(scale).own();
    strip.crop(encoder.halo());
    CausalState strip_state = encoder.start(frames.count);
    for (int64_t frame = 0; frame < frames.count; ++frame) {
      Tensor x = encoder.downsample(upload_rows(frames, frame, rows, config.channels, context.placement), strip_state);
      if (x) x = joiner.add(strip.own_rows(x), i, strips);
      if (x) moments.push_back(encoder.finish(x, clip_state));
    }
  }
  return LatentNorm(config.latents_mean, config.latents_std, vae.device()).posterior(concatenate(moments, 1));
}

}  // namespace upslope::vae::causal
