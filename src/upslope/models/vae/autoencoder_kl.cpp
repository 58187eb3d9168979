#include "upslope/models/vae/autoencoder_kl.h"

#include "upslope/core/error.h"
#include "upslope/models/encoders/resident_layers.h"
#include "upslope/models/vae/decoder.h"
#include "upslope/models/vae/encoder.h"
#include "upslope/models/vae/encoding.h"

namespace upslope::vae {
namespace {

class AutoencoderKl final : public Vae {
 public:
  AutoencoderKl(KlConfig config, WeightSource& weights) : config_(std::move(config)), weights_(&weights) {}

  int64_t latent_channels() const override { return config_.latent_channels; }
  int64_t spatial_scale() const override { return config_.spatial_scale(); }

  Posterior encode(const Frames& frames, const EncodeContext& context) const override {
    require_encodable(frames, spatial_scale() * config_.patch, *weights_);
    require_input(frames.count == 1, "this model's VAE takes one picture, not {} frames", frames.count);
    const nn::Parameters vae = parameters_on(context.placement);
    const auto encoder = encoder_layer(context, vae, [&] { return ImageEncoder(config_, vae); });
    weights_->require_all_taken(std::array<std::string_view, 3>{"decoder.", "post_quant_conv.", "bn."});
    const Tensor pixels = upload_rows(frames, 0, {0, frames.height}, channels(), vae.placement());
    return LatentNorm::of(config_, vae).posterior((*encoder)(pixels.unsqueeze(0).unsqueeze(0), context.strips));
  }

  std::unique_ptr<Decoder> load_decoder(Placement placement) const override {
    const nn::Parameters vae = parameters_on(placement);
    auto decoder = vae::load_decoder(config_, vae, LatentNorm::of(config_, vae));
    weights_->require_all_taken(std::array<std::string_view, 3>{"encoder.", "quant_conv.", "bn.num_batches_tracked"});
    return decoder;
  }

 private:
  nn::Parameters parameters_on(Placement placement) const {
    if (placement.dtype == DType::f16 && config_.overflows_fp16) placement.dtype = DType::f32;
    return {*weights_, placement};
  }

  KlConfig config_;
  WeightSource* weights_;
};

}  // namespace

std::unique_ptr<Vae> open_kl(const Config& config, WeightSource& weights) {
  return std::make_unique<AutoencoderKl>(KlConfig::read(config), weights);
}

std::unique_ptr<Vae> open_kl(KlConfig config, WeightSource& weights) {
  return std::make_unique<AutoencoderKl>(std::move(config), weights);
}

std::unique_ptr<Vae> open_kl_flux2(const Config& config, WeightSource& weights) {
  return std::make_unique<AutoencoderKl>(KlConfig::read_flux2(config), weights);
}

}  // namespace upslope::vae
