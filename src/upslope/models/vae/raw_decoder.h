#pragma once

#include "upslope/io/config.h"
#include "upslope/io/weight_source.h"
#include "upslope/models/vae/vae.h"

namespace upslope::vae {

/// A VAE's `decode` as diffusers has it: from latents that are not normalised, to pixels from -1 to 1.
class RawDecoder {
 public:
  /// The config's `_class_name` says which VAE it is. `weights` need hold only the decoder's.
  RawDecoder(const Config& config, WeightSource& weights, Placement placement);

  /// Latents and pixels are both [1, channels, frames, height, width].
  Shape pixel_shape(const Shape& latents) const;
  /// More `strips` take less memory, and give the same result.
  void decode(const Tensor& latents, int64_t strips, const Tensor& pixels) const;

 private:
  std::unique_ptr<Decoder> decoder_;
  int64_t latent_channels_ = 0;
  int64_t channels_ = 3;
  int64_t spatial_scale_ = 1;
  int64_t temporal_scale_ = 1;
};

}  // namespace upslope::vae
