#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "upslope/models/conditioning.h"
#include "upslope/models/decoder.h"

namespace upslope {

/// A picture or a clip for a VAE to encode.
struct Frames {
  int64_t count;
  int64_t height;
  int64_t width;
  /// Returns one frame's values [height, width, Vae::channels()], from -1 to 1. A long clip is never whole in memory.
  std::function<std::vector<float>(int64_t index)> frame;
};

/// The diagonal Gaussian that a VAE's encoder gives, normalised as the transformer takes its latents. Each tensor is
/// fp32 [1, channels, frames, height, width].
struct Posterior {
  Tensor mean;
  Tensor deviation;
};

/// A VAE as it is stored: its config, and weights that are on no device yet.
class Vae {
 public:
  virtual ~Vae() = default;

  /// Returns the channels of a pixel: 3, or 4 with alpha.
  virtual int64_t channels() const { return 3; }
  virtual int64_t latent_channels() const = 0;
  /// One latent covers this many pixels along each side.
  virtual int64_t spatial_scale() const = 0;

  virtual Posterior encode(const Frames& frames, const EncodeContext& context) const = 0;
  virtual std::unique_ptr<Decoder> load_decoder(Placement placement) const = 0;
};

}  // namespace upslope
