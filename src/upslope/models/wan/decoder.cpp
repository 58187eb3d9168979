#include "upslope/models/wan/decoder.h"

#include <optional>

#include "upslope/core/copy.h"
#include "upslope/nn/convolution.h"
#include "upslope/nn/linear.h"
#include "upslope/nn/norm.h"
#include "upslope/ops/attention.h"
#include "upslope/ops/elementwise.h"

// Throughout, x is one frame: [1, 1, height, width, channels].

namespace upslope::wan {
namespace {

using nn::FrameHistory;

/// Wan divides by the larger of the length and 1e-12, and multiplies by sqrt(channels): an RMS norm.
nn::RmsNorm channel_norm(const nn::Parameters& parameters, const Shape& stored) {
  return {parameters.precise("gamma", stored).flatten(0, -1), 1e-24F / static_cast<float>(stored[0])};
}

/// Norm, SiLU, and a causal 3x3x3 convolution.
class NormedConvolution {
 public:
  NormedConvolution(const nn::Parameters& norm, const nn::Parameters& convolution, int64_t in, int64_t out)
      : norm_(channel_norm(norm, {in, 1, 1, 1})), convolution_(convolution, in, out, {3, 3, 3}) {}

  Tensor operator()(const Tensor& x, FrameHistory& history, const Tensor& residual = {}) const {
    norm_(x, {.activation = Activation::silu, .into = convolution_.next_input(x, history)});
    return convolution_.advance(history, residual);
  }

 private:
  nn::RmsNorm norm_;
  nn::CausalConvolution convolution_;
};

class ResidualBlock {
 public:
  ResidualBlock(const nn::Parameters& parameters, int64_t in, int64_t out)
      : first_(parameters / "norm1", parameters / "conv1", in, out),
        second_(parameters / "norm2", parameters / "conv2", out, out) {
    if (in != out)
      shortcut_.emplace(parameters / "conv_shortcut", nn::LinearShape{.in = in, .out = out, .kernel = {1, 1, 1}});
  }

  Tensor operator()(const Tensor& x, FrameHistory& history) const {
    return second_(first_(x, history), history, shortcut_ ? (*shortcut_)(x) : x);
  }

 private:
  NormedConvolution first_;
  NormedConvolution second_;
  std::optional<nn::Linear> shortcut_;
};

/// One head, over the pixels of a frame.
class FrameAttention {
 public:
  FrameAttention(const nn::Parameters& parameters, int64_t channels)
      : norm_(channel_norm(parameters / "norm", {channels, 1, 1})),
        qkv_(parameters / "to_qkv", {.in = channels, .out = 3 * channels, .kernel = {1, 1}}),
        out_(parameters / "proj", {.in = channels, .out = channels, .kernel = {1, 1}}) {}

  Tensor operator()(const Tensor& x) const {
    const auto [q, k, v] = qkv_(norm_(x)).flatten(1, 3).unsqueeze(2).chunk<3>(-1);
    return out_(attention(q, k, v).reshape(x.shape()), {.residual = x});
  }

 private:
  nn::RmsNorm norm_;
  nn::Linear qkv_;
  nn::Linear out_;
};

/// Doubles the height and width and halves the channels. Some make two frames of each one after the clip's first.
class Upsampler {
 public:
  Upsampler(const nn::Parameters& parameters, int64_t channels, bool doubles_time)
      : in_space_(parameters / "resample" / 1, channels, channels / 2, 3) {
    if (doubles_time) in_time_.emplace(parameters / "time_conv", channels, 2 * channels, Shape{3, 1, 1});
  }

  std::vector<Tensor> spread_in_time(const Tensor& x, bool is_first, FrameHistory& history) const {
    if (!in_time_ || is_first) return {x};
    const auto [earlier, later] = (*in_time_)(x, history).chunk<2>(-1);
    return {earlier, later};
  }

  Tensor spread_in_space(const Tensor& x) const {
    const Tensor blocks = x.unsqueeze(4).unsqueeze(3);  // each pixel becomes 2x2
    return in_space_(contiguous(blocks.expand(blocks.shape().with(3, 2).with(5, 2))).flatten(4, 5).flatten(2, 3));
  }

 private:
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
  int64_t channels = config.base_dim * config.dim_mult.back();
  for (int64_t i = 0; i < count; ++i) {
    const int64_t out = config.base_dim * config.dim_mult[count - 1 - i];
    for (int64_t block = 0; block <= config.residual_blocks; ++block) {
      levels[i].blocks.emplace_back(parameters / i / "resnets" / block, block == 0 ? channels : out, out);
    }
    if (i + 1 < count)
      levels[i].upsampler.emplace(parameters / i / "upsamplers" / 0, out, config.halves_time[count - 2 - i]);
    channels = out / 2;
  }
  return levels;
}

}  // namespace

class Decoder::Network {
 public:
  using OnFrame = std::function<void(const Tensor&)>;

  Network(const VaeConfig& c, const nn::Parameters& vae, const nn::Parameters& decoder, int64_t widest)
      : dtype_(vae.dtype()),
        mean_(Tensor::from_host(c.latents_mean, {c.latent_channels}, vae.device())),
        deviation_(Tensor::from_host(c.latents_std, {c.latent_channels}, vae.device())),
        mix_(vae / "post_quant_conv", {.in = c.latent_channels, .out = c.latent_channels, .kernel = {1, 1, 1}}),
        input_(decoder / "conv_in", c.latent_channels, widest, {3, 3, 3}),
        before_attention_(decoder / "mid_block.resnets.0", widest, widest),
        attention_(decoder / "mid_block.attentions.0", widest),
        after_attention_(decoder / "mid_block.resnets.1", widest, widest),
        levels_(make_levels(c, decoder / "up_blocks")),
        output_(decoder / "norm_out", decoder / "conv_out", c.base_dim * c.dim_mult.front(), 3) {}

  void decode(const Tensor& latents, const OnFrame& on_frame) const {
    FrameHistory history;
    for (int64_t t = 0; t < latents.size(2); ++t) {
      const Tensor latent = latents.narrow(2, t, 1).permute({0, 2, 3, 4, 1}) * deviation_ + mean_;
      Tensor x = input_(mix_(cast(latent, dtype_)), history);
      x = after_attention_(attention_(before_attention_(x, history)), history);
      climb(0, std::move(x), t == 0, history, on_frame);
    }
  }

 private:
  void climb(size_t index, Tensor x, bool is_first, FrameHistory& history, const OnFrame& on_frame) const {
    const auto& [blocks, upsampler] = levels_[index];
    for (const ResidualBlock& block : blocks) x = block(x, history);
    if (!upsampler) {
      on_frame(clamp(affine(cast(output_(x, history), DType::f32), 0.5F, 0.5F), 0, 1).flatten(0, 2));
      return;
    }
    for (const Tensor& frame : upsampler->spread_in_time(x, is_first, history)) {
      climb(index + 1, upsampler->spread_in_space(frame), is_first, history, on_frame);
    }
  }

  DType dtype_;
  Tensor mean_;
  Tensor deviation_;
  nn::Linear mix_;
  nn::CausalConvolution input_;
  ResidualBlock before_attention_;
  FrameAttention attention_;
  ResidualBlock after_attention_;
  std::vector<Level> levels_;
  NormedConvolution output_;
};

Decoder::Decoder(const VaeConfig& config, const nn::Parameters& parameters)
    : network_(std::make_unique<Network>(config, parameters, parameters / "decoder",
                                         config.base_dim * config.dim_mult.back())) {}

Decoder::~Decoder() = default;

void Decoder::decode(const Tensor& latents, const std::function<void(const Tensor&)>& on_frame) const {
  network_->decode(latents, on_frame);
}

}  // namespace upslope::wan
