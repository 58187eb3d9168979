#pragma once

#include <array>

#include "upslope/models/model.h"

namespace upslope {

/// A linear guess at the colour of each latent cell. It is fitted to the model's own VAE, so no model needs a table.
class LatentColours {
 public:
  /// Decodes one small frame.
  LatentColours(const Decoder& decoder, int64_t channels, Device& device);

  /// The middle frame, with a pixel for each cell.
  Picture picture_of(const Tensor& latents) const;

 private:
  using Colour = std::array<float, 3>;

  Colour mean_{};
  std::vector<Colour> slopes_;  // of each channel
};

}  // namespace upslope
