#pragma once

#include <functional>

#include "upslope/core/communicator.h"

namespace upslope {

/// A VAE's decoder on a device.
class Decoder {
 public:
  using OnFrame = std::function<void(const Tensor&)>;

  /// A rank can decode its rows in several strips, one after another. That takes less memory and more time, and gives
  /// the same result.
  struct Strips {
    int64_t count = 1;
    /// The decoder calls this for each frame that still waits for later strips.
    std::function<void()> on_unfinished_frame = [] {};
  };

  virtual ~Decoder() = default;

  /// Calls `on_frame` with each fp32 frame [height, width, 3 or 4], from 0 to 1, once its work is queued. `latents`
  /// are those of the model's first LatentSpec. Each rank of `group` decodes its share of their rows.
  virtual void decode(const Tensor& latents, Communicator& group, const Strips& strips,
                      const OnFrame& on_frame) const = 0;
};

}  // namespace upslope
