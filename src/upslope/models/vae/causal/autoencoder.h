#pragma once

#include "upslope/models/vae/causal/decoder.h"
#include "upslope/models/vae/causal/encoder.h"

namespace upslope::vae::causal {

/// A VAE that is causal in time. It works a frame at a time, in memory that does not grow with the clip.
class Autoencoder final : public Vae {
 public:
  /// The weights must outlive this object.
  Autoencoder(Kind kind, const Config& config, WeightSource& weights)
      : config_(VaeConfig::read(config, kind)), weights_(&weights) {}

  const VaeConfig& config() const { return config_; }

  int64_t channels() const override { return config_.channels; }
  int64_t latent_channels() const override { return config_.latent_channels; }
  int64_t spatial_scale() const override { return config_.spatial_scale(); }
  int64_t temporal_scale() const { return config_.temporal_scale(); }

  Posterior encode(const Frames& frames, const EncodeContext& context) const override {
    return encode_clip(config_, *weights_, frames, context);
  }
  std::unique_ptr<Decoder> load_decoder(Placement placement) const override {
    return causal::load_decoder(config_, *weights_, placement);
  }

 private:
  VaeConfig config_;
  WeightSource* weights_;
};

}  // namespace upslope::vae::causal
