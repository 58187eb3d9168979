#include "upslope/models/vae/layers.h"

#include <optional>

#include "upslope/nn/convolution.h"
#include "upslope/nn/linear.h"
#include "upslope/ops/attention.h"

namespace upslope::vae {
namespace {

constexpr float epsilon = 1e-6F;

class NormedConvolution {
 public:
  NormedConvolution(const nn::Parameters& norm, const nn::Parameters& convolution, int64_t in, int64_t out,
                    int64_t groups)
      : norm_(norm, in, groups, epsilon), convolution_(convolution, in, out, 3) {}

  Tensor operator()(const Tensor& x, const Normalise& normalise, const Tensor& residual = {}) const {
    const Tensor normed = x ? normalise(norm_, x) : x;
    return normed ? convolution_(normed, residual) : normed;
  }

 private:
  nn::GroupNorm norm_;
  nn::Convolution2d convolution_;
};

/// Single-head self-attention over all pixels.
Layer attention_block(const nn::Parameters& parameters, int64_t channels, int64_t groups) {
  const nn::LinearShape square{.in = channels, .out = channels};
  const nn::GroupNorm norm(parameters / "group_norm", channels, groups, epsilon);
  const nn::Projections<3> qkv({parameters / "to_q", parameters / "to_k", parameters / "to_v"}, square);
  const nn::Linear out(parameters / "to_out.0", square);
  return [=](const Tensor& x, const Normalise& /*whole*/) {
    const auto [q, k, v] = qkv(norm(x).flatten(1, 3).unsqueeze(2));
    return out(attention(q, k, v).reshape(x.shape()), {.residual = x});
  };
}

}  // namespace

Layer residual_block(const nn::Parameters& parameters, int64_t in, int64_t out, int64_t groups) {
  const NormedConvolution first(parameters / "norm1", parameters / "conv1", in, out, groups);
  const NormedConvolution second(parameters / "norm2", parameters / "conv2", out, out, groups);
  std::optional<nn::Linear> shortcut;
  if (in != out)
    shortcut.emplace(parameters / "conv_shortcut", nn::LinearShape{.in = in, .out = out, .kernel = {1, 1}});
  return [=](const Tensor& x, const Normalise& normalise) {
    const Tensor hidden = first(x, normalise);
    return second(hidden, normalise, hidden && shortcut ? (*shortcut)(x) : x);
  };
}

std::vector<Layer> middle_block(const nn::Parameters& half, int64_t width, const KlConfig& config) {
  std::vector<Layer> layers{residual_block(half / "mid_block.resnets.0", width, width, config.groups)};
  if (config.has_attention) layers.push_back(attention_block(half / "mid_block.attentions.0", width, config.groups));
  layers.push_back(residual_block(half / "mid_block.resnets.1", width, width, config.groups));
  return layers;
}

Layer output_layer(const nn::Parameters& half, int64_t in, int64_t out, int64_t groups) {
  return NormedConvolution(half / "conv_norm_out", half / "conv_out", in, out, groups);
}

}  // namespace upslope::vae
