#pragma once

#include <array>
#include <functional>
#include <memory>
#include <string_view>

#include "upslope/models/wan/config.h"
#include "upslope/nn/parameters.h"

namespace upslope::wan {

/// The decoder of Wan's VAE. It is causal in time and works a frame at a time, in memory that does not grow with the
/// clip.
class Decoder {
 public:
  /// The starts of the names in the VAE's checkpoint that decoding has no need of.
  static constexpr std::array<std::string_view, 2> unneeded_weights{"encoder.", "quant_conv."};

  Decoder(const VaeConfig& config, const nn::Parameters& parameters);
  ~Decoder();

  /// Hands each fp32 frame [height, width, 3], from 0 to 1, to `on_frame` as soon as its work is queued.
  /// `latents` is fp32 [1, channels, frames, height, width], as the sampler leaves it.
  void decode(const Tensor& latents, const std::function<void(const Tensor&)>& on_frame) const;

 private:
  class Network;
  std::unique_ptr<const Network> network_;
};

}  // namespace upslope::wan
