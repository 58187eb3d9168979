#pragma once

#include "upslope/models/model.h"

namespace upslope {

/// What fine-tuning needs of a Model beside what generation does.
class Trainable {
 public:
  struct Info {
    Config transformer;  // This is the transformer's config as diffusers stores it.
    /// The shape of each tensor of a clip's conditioning, without the batch axis, and with -1 for any length. A dataset
    /// has the columns KEY_bytes, KEY_shape and KEY_dtype for each, so use FastVideo's names where it has one.
    std::map<std::string, Shape> conditioning;
    /// The statistics of each channel of the first latents. The transformer sees (the VAE's latents - mean) /
    /// deviation.
    std::vector<float> latents_mean;
    std::vector<float> latents_deviation;
  };

  virtual ~Trainable() = default;

  virtual Info training_info() const = 0;
  /// Encodes a clip to whole latents: the mode of the VAE's posterior, normalised for the transformer.
  virtual Latents encode_frames(std::span<const Picture> frames, const EncodeContext& context) const = 0;
  /// Returns the inputs that a job would give to generate this clip, such as its first frame.
  virtual Inputs inputs_of(std::span<const Picture> /*frames*/) const { return {}; }
  /// Prepares a dataset's conditioning for one training step. Some steps drop the prompt, so that the model keeps its
  /// classifier-free guidance.
  virtual Conditioning for_training(Conditioning stored, bool drops_prompt) const = 0;
  /// Whether a block's weight is used before the first block runs, so that its gradient is among the last to be final.
  virtual bool is_used_early(std::string_view /*weight*/) const { return false; }

  /// Throws an InputError if the model cannot be fine-tuned.
  static const Trainable& of(const Model& model) {
    require_input(model.trainable() != nullptr,
                  "--model {} cannot be fine-tuned. Name a text-to-video model that has one transformer, and needs no "
                  "picture or control clip",
                  model.name());
    return *model.trainable();
  }
};

}  // namespace upslope
