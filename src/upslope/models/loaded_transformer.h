#pragma once

#include "upslope/models/model.h"
#include "upslope/nn/lora_swapper.h"

namespace upslope {

/// One of a model's transformers on a device, with the offloader of its blocks. Its LoRAs can be swapped.
class LoadedTransformer {
 public:
  LoadedTransformer(std::shared_ptr<const Model> model, size_t index, Placement placement,
                    nn::BlockOffloader::Options options);

  const TransformerModel& get() const { return *transformer_; }
  size_t index() const { return index_; }
  /// Returns the bytes of the weights that stay on the device.
  size_t parameter_bytes() const { return parameter_bytes_; }
  /// Whether the weights are this model's, with its LoRAs.
  bool is_of(const Model& model) const { return &weights_of(model) == &weights_of(*model_); }

  /// Takes the LoRAs of `model`, on the current stream. Every Denoiser must then be bound again. If it refuses or
  /// throws, this object may only be destroyed. It refuses a model that differs in more than its LoRAs.
  nn::Swap swap_to(std::shared_ptr<const Model> model);
  /// Lets swaps keep up to this many bytes on the device, which makes later ones faster. At first they keep none.
  void limit_copies(size_t bytes);

 private:
  WeightSource& weights_of(const Model& model) const { return model.weights(model.transformer_names()[index_]); }

  std::shared_ptr<const Model> built_by_;  // The transformer may refer to this model's configs and weights.
  std::shared_ptr<const Model> model_;
  size_t index_;
  Device* device_;
  nn::LoraSwapper swapper_;
  nn::BlockOffloader offloader_;
  std::unique_ptr<TransformerModel> transformer_;
  size_t parameter_bytes_;
};

}  // namespace upslope
