// The part of Model that fine-tuning uses.

#include "upslope/models/model_inputs.h"

namespace upslope {

TrainingInfo Model::training_info() const { throw InputError("--model {} cannot be fine-tuned", name_); }

// A transformer with a guidance embedding is trained at a scale of 1, where its velocity is the unguided one.
Settings Model::training_settings(Settings sized) const {
  sized.guidance_scale = 1;
  sized.strength.reset();
  return sized;
}

Tensor Model::encode_unscaled(std::span<const Picture> frames, const EncodeContext& context) const {
  return encode(frames, ImageSize::of(frames[0]), context).mean;
}

Latents Model::encode_frames(std::span<const Picture> frames, const EncodeContext& context) const {
  return {{latents(default_settings())[0].name, encode_unscaled(frames, context)}};
}

Conditioning Model::encode_training_inputs(const Inputs& inputs, const Settings& settings,
                                           const EncodeContext& context) const {
  return encodes_inputs(*this, inputs) ? encode_inputs(inputs, settings, context) : Conditioning();
}

Conditioning Model::dropped_caption(const EncodeContext& context) const {
  return encode_prompts(std::array{std::string()}, {}, defaults(), context)[0];
}

}  // namespace upslope
