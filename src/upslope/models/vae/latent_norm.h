#pragma once

#include "upslope/models/vae/config.h"
#include "upslope/models/vae/vae.h"
#include "upslope/nn/parameters.h"

namespace upslope::vae {

/// Converts between a VAE's own latents and the normalised ones that a transformer takes.
class LatentNorm {
 public:
  /// Each is fp32 [channels], or [side, side, channels] if it depends on a latent's place within a square patch.
  LatentNorm(Tensor mean, Tensor deviation) : mean_(std::move(mean)), deviation_(std::move(deviation)) {}
  LatentNorm(const std::vector<float>& mean, const std::vector<float>& deviation, Device& device);
  static LatentNorm of(const KlConfig& config, const nn::Parameters& vae);

  /// Takes all rows of normalised latents [1, channels, frames, height, width], and returns the VAE's own, with the
  /// channels last.
  Tensor denormalised(const Tensor& latents) const;
  /// Undoes denormalised().
  Tensor normalised(const Tensor& x) const;
  /// Takes an encoder's output [1, frames, height, width, 2 * channels]: the mean, and then the log-variance.
  Posterior posterior(const Tensor& moments) const;

 private:
  Tensor mean_;
  Tensor deviation_;
};

}  // namespace upslope::vae
