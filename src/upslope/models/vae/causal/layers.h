#pragma once

// What the encoder and the decoder share. Throughout, x is one frame: [1, 1, height, width, channels].
// Past its middle block, the decoder gives all frames of a latent at once to a device that `copies_views`.

#include <optional>

#include "upslope/nn/convolution.h"
#include "upslope/nn/linear.h"
#include "upslope/nn/norm.h"
#include "upslope/ops/attention.h"

namespace upslope::vae::causal {

/// The norm divides by max(L2 norm, 1e-12) and multiplies by sqrt(channels), which makes it an RMS norm.
inline nn::RmsNorm channel_norm(const nn::Parameters& parameters, const Shape& stored) {
  return {parameters.precise("gamma", stored).flatten(0, -1), 1e-24F / static_cast<float>(stored[0])};
}

/// Norm, SiLU, and a causal convolution of 3x3 pixels in `taps` frames.
class NormedConvolution {
 public:
  NormedConvolution(const nn::Parameters& norm, const nn::Parameters& convolution, int64_t in, int64_t out,
                    int64_t taps)
      : norm_(channel_norm(norm, {in, 1, 1, 1})), convolution_(convolution, in, out, {taps, 3, 3}) {}

  Tensor operator()(const Tensor& x, nn::FrameHistory& history, const Tensor& residual = {}) const {
    norm_(x, {.activation = Activation::silu, .into = convolution_.next_input(x, history)});
    return convolution_.advance(history, residual);
  }

 private:
  nn::RmsNorm norm_;
  nn::CausalConvolution convolution_;
};

class ResidualBlock {
 public:
  ResidualBlock(const nn::Parameters& parameters, int64_t in, int64_t out, int64_t taps)
      : first_(parameters / "norm1", parameters / "conv1", in, out, taps),
        second_(parameters / "norm2", parameters / "conv2", out, out, taps) {
    if (in != out)
      shortcut_.emplace(parameters / "conv_shortcut", nn::LinearShape{.in = in, .out = out, .kernel = {1, 1, 1}});
  }

  Tensor operator()(const Tensor& x, nn::FrameHistory& history) const {
    return second_(first_(x, history), history, shortcut_ ? (*shortcut_)(x) : x);
  }

 private:
  NormedConvolution first_;
  NormedConvolution second_;
  std::optional<nn::Linear> shortcut_;
};

/// Single-head self-attention over the pixels of one frame.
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

class MiddleBlock {
 public:
  MiddleBlock(const nn::Parameters& parameters, int64_t channels, int64_t taps)
      : before_(parameters / "resnets.0", channels, channels, taps),
        attention_(parameters / "attentions.0", channels),
        after_(parameters / "resnets.1", channels, channels, taps) {}

  Tensor operator()(const Tensor& x, nn::FrameHistory& history) const {
    return after_(attention_(before_(x, history)), history);
  }

 private:
  ResidualBlock before_;
  FrameAttention attention_;
  ResidualBlock after_;
};

}  // namespace upslope::vae::causal
