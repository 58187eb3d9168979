#pragma once

#include "upslope/models/encoders/clip/text_encoder.h"
#include "upslope/models/encoders/t5/encoder.h"
#include "upslope/models/flux/transformer.h"
#include "upslope/models/model.h"

namespace upslope::flux {

/// Returns the options that every FLUX.1 model has.
SettingsTable flux_options();

/// FLUX.1 dev and schnell. Kontext and Fill add their pictures to this.
class Flux : public Model {
 public:
  explicit Flux(const ModelFiles& files) : Flux(files, /*takes_mask=*/false) {}

  Geometry geometry() const override;
  std::optional<ImageToImage> image_to_image() const override;

  int64_t prompt_layers() const override { return clip_.layers() + t5_.config.layers; }
  std::vector<Conditioning> encode_prompts(std::span<const std::string> prompts, const Inputs& inputs,
                                           const Settings& settings, const EncodeContext& context) const override;

  Guidance guidance(const Settings& settings, float timestep) const override;
  TeaCacheFit teacache() const override;
  std::optional<MagCacheTable> magcache(const Settings& settings) const override;
  int64_t depth(size_t transformer) const override;
  std::unique_ptr<TransformerModel> load(size_t transformer, const nn::Parameters& parameters,
                                         nn::BlockOffloader& offloader) const override;

  const Vae& vae() const override { return *vae_; }

  TrainingInfo training_info() const override;

 protected:
  /// `takes_mask` says that the transformer's input has the channels of a masked picture and its mask.
  Flux(const ModelFiles& files, bool takes_mask);

  /// Whether the transformer has FLUX.1-dev's sizes and inputs.
  bool is_like_dev() const;
  /// Returns a pipeline's defaults. A transformer that takes no guidance gets none.
  Settings defaults_with(int64_t steps, double guidance_scale) const;
  Schedule whole_schedule(const Settings& settings) const override;
  void check_settings(Settings& settings, Listener& listener) const override;

 private:
  bool packs_latents() const override { return true; }

  Settings default_settings() const override;
  void adapt_defaults(Settings& settings, const Inputs& inputs, const Arguments& given) const override;
  SettingsTable own_options() const override { return flux_options(); }

  clip::TextEncoder clip_;
  t5::TextEncoder t5_;
  TransformerConfig transformer_;
  std::unique_ptr<Vae> vae_;
  bool has_default_strength_;
  bool may_be_kontext_;
};

}  // namespace upslope::flux
