#pragma once

#include "upslope/models/vae/level.h"

namespace upslope::vae {

/// AutoencoderKL's encoder on a device.
class ImageEncoder {
 public:
  ImageEncoder(const KlConfig& config, const nn::Parameters& vae);

  /// Takes pixels [1, 1, height, width, 3], and returns the latents' mean and log-variance, with the channels last.
  /// More strips take less memory and more time, and give the same result.
  Tensor operator()(Tensor x, int64_t strips) const;

 private:
  std::vector<Level> levels_;
  std::vector<Layer> middle_;  // These layers come after the levels, and run on the whole picture.
};

}  // namespace upslope::vae
