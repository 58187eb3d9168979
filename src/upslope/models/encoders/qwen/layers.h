#pragma once

// What the language model and the vision towers share.

#include <array>
#include <cmath>
#include <span>
#include <vector>

#include "upslope/nn/linear.h"
#include "upslope/ops/activation.h"
#include "upslope/ops/rotate.h"

namespace upslope::qwen {

/// A token's time, row and column. All three are equal for text.
using Position = std::array<int64_t, 3>;

/// RoPE that pairs each channel of a head's first half with one of its second.
class Rope {
 public:
  /// Pair i turns by its position along axes[i]. The frequencies fall from 1 towards 1 / theta in `steps` pairs, and
  /// then start again.
  Rope(std::span<const Position> positions, std::span<const int> axes, int64_t steps, double theta, Device& device) {
    // The angles are rounded to fp32 as transformers rounds them, which shows from a few hundred tokens on.
    std::vector<float> frequencies(axes.size());
    for (int64_t pair = 0; pair < std::ssize(axes); ++pair) {
      const float exponent = static_cast<float>(pair % steps) / static_cast<float>(steps);
      frequencies[pair] = 1 / std::pow(static_cast<float>(theta), exponent);
    }
    std::vector<float> cosines;
    std::vector<float> sines;
    for (const Position& position : positions) {
      for (size_t pair = 0; pair < axes.size(); ++pair) {
        const float angle = static_cast<float>(position[axes[pair]]) * frequencies[pair];
        cosines.push_back(std::cos(angle));
        sines.push_back(std::sin(angle));
      }
    }
    cosines_ = Tensor::from_host(cosines, {std::ssize(positions), std::ssize(axes)}, device);
    sines_ = Tensor::from_host(sines, cosines_.shape(), device);
  }

  // x is [1, tokens, heads, dim].
  Tensor operator()(const Tensor& x) const {
    return rotate(x, cosines_, sines_, {.interleaved = false, .backwards = false});
  }

 private:
  Tensor cosines_;
  Tensor sines_;
};

/// SwiGLU, or its like with another activation.
class GatedMlp {
 public:
  GatedMlp(const nn::Parameters& parameters, int64_t width, int64_t hidden, op::Curve activation, bool bias)
      : gate_(parameters / "gate_proj", {.in = width, .out = hidden, .bias = bias}),
        up_(parameters / "up_proj", {.in = width, .out = hidden, .bias = bias}),
        down_(parameters / "down_proj", {.in = hidden, .out = width, .bias = bias}),
        activation_(activation) {}

  Tensor operator()(const Tensor& x, const Epilogue& epilogue) const {
    return down_(activate(gate_(x), up_(x), {activation_}), epilogue);
  }

 private:
  nn::Linear gate_;
  nn::Linear up_;
  nn::Linear down_;
  op::Curve activation_;
};

}  // namespace upslope::qwen
