#pragma once

#include "upslope/io/layouts/component.h"
#include "upslope/io/lora/lora_file.h"
#include "upslope/models/family.h"

namespace upslope {

/// A transformer of any family, without the rest of its model. Its weights are on no device yet.
struct StoredTransformer {
  /// The config's `_class_name` gives the family. The tensors may have the names of any of its layouts.
  static StoredTransformer of(const Config& config, const StoredTensors& tensors);
  /// Reads `model` as --model does, and any `file` as the flag of `component` does. No other component is needed.
  static StoredTransformer open(const std::filesystem::path& model, const std::string& component,
                                const std::filesystem::path& file);

  /// Adds one LoRA's updates. Throws an InputError that names any that does not fit.
  void add_lora(std::span<const LoraUpdate> updates, float strength);

  TransformerSpec spec() const { return family->transformer_spec(component.config); }
  /// Returns the transformer as a model whose pixels are its latents, and whose schedule is its settings' `timesteps`.
  /// Presets are chosen for it, and it is loaded, as any model is. It cannot encode or decode. `base` is
  /// the same transformer with other LoRAs.
  std::shared_ptr<const Model> as_model(std::shared_ptr<const Model> base = nullptr) const;

  const Family* family;
  Component component;
};

}  // namespace upslope
