#pragma once

// What the encoder and the decoder of AutoencoderKL share. Throughout, x is [1, 1, height, width, channels].

#include <functional>

#include "upslope/models/vae/config.h"
#include "upslope/nn/norm.h"

namespace upslope::vae {

/// Applies a group norm and SiLU. It may return an absent tensor to end the pass, and the later layers pass that on.
using Normalise = std::function<Tensor(const nn::GroupNorm&, const Tensor&)>;
using Layer = std::function<Tensor(const Tensor&, const Normalise&)>;

inline Tensor normalise_whole(const nn::GroupNorm& norm, const Tensor& x) { return norm(x, Activation::silu); }

/// Makes a Layer of one that has no norm.
template <class Plain>
Layer plain_layer(const Plain& layer) {
  return [layer](const Tensor& x, const Normalise& /*unused*/) { return layer(x); };
}

Layer residual_block(const nn::Parameters& parameters, int64_t in, int64_t out, int64_t groups);
/// The layers of `half`'s middle block. They need the whole picture.
std::vector<Layer> middle_block(const nn::Parameters& half, int64_t width, const KlConfig& config);
/// The norm and the convolution that end `half`, which is the encoder or the decoder.
Layer output_layer(const nn::Parameters& half, int64_t in, int64_t out, int64_t groups);

}  // namespace upslope::vae
