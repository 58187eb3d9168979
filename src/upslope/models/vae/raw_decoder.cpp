#include "upslope/models/vae/raw_decoder.h"

#include <algorithm>

#include "upslope/core/copy.h"
#include "upslope/core/error.h"
#include "upslope/models/vae/autoencoder_kl.h"
#include "upslope/models/vae/causal/decoder.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/layer_scope.h"

namespace upslope::vae {

RawDecoder::RawDecoder(const Config& config, WeightSource& weights, Placement placement) {
  const std::string name = config.text("_class_name", "");
  if (name == "AutoencoderKL" || name == "AutoencoderKLFlux2") {
    KlConfig c = name == "AutoencoderKL" ? KlConfig::read(config) : KlConfig::read_flux2(config);
    c.scale = 1;
    c.shift = 0;
    c.has_batch_norm = c.clamps = false;
    decoder_ = open_kl(c, weights)->load_decoder(placement);
    latent_channels_ = c.latent_channels;
    spatial_scale_ = c.spatial_scale();
    return;
  }
  constexpr std::array kinds{causal::Kind::wan, causal::Kind::qwen_image, causal::Kind::qwen_image21};
  const auto* kind = std::ranges::find(kinds, name, causal::class_name);
  require_input(kind != kinds.end(), "Upslope has no VAE of the class {}", name);
  causal::VaeConfig c = causal::VaeConfig::read(config, *kind);
  std::ranges::fill(c.latents_mean, 0.0F);
  std::ranges::fill(c.latents_std, 1.0F);
  decoder_ = causal::load_decoder(c, weights, placement);
  latent_channels_ = c.latent_channels;
  channels_ = c.channels;
  spatial_scale_ = c.spatial_scale();
  temporal_scale_ = c.temporal_scale();
}

Shape RawDecoder::pixel_shape(const Shape& latents) const {
  require(latents.rank() == 5 && latents[1] == latent_channels_ && latents.count() > 0,
          "the latents are {}, but this VAE takes [batch, {}, frames, height, width]", latents, latent_channels_);
  return {latents[0], channels_, ((latents[2] - 1) * temporal_scale_) + 1, latents[3] * spatial_scale_,
          latents[4] * spatial_scale_};
}

void RawDecoder::decode(const Tensor& latents, int64_t strips, const Tensor& pixels) const {
  const LayerScope scope("vae");
  LocalCommunicator alone;
  int64_t done = 0;
  decoder_->decode(contiguous(cast(latents, DType::f32)), alone, {strips}, [&](const Tensor& frame) {
    copy(affine(frame, 2, -1).permute({2, 0, 1}), pixels.select(0, 0).select(1, done++));
  });
}

}  // namespace upslope::vae
