#include "upslope/models/loaded_transformer.h"

namespace upslope {

LoadedTransformer::LoadedTransformer(std::shared_ptr<const Model> model, size_t index, Placement placement,
                                     nn::BlockOffloader::Options options)
    : built_by_(std::move(model)),
      model_(built_by_),
      index_(index),
      device_(placement.device),
      swapper_(weights_of(*model_)),
      offloader_(std::move(options)) {
  const nn::Parameters parameters = nn::Parameters(weights_of(*model_), placement).swappable(swapper_);
  transformer_ = model_->load(index, parameters, offloader_);
  swapper_.finish_loading();
  parameter_bytes_ = parameters.kept_bytes();
}

nn::Swap LoadedTransformer::swap_to(std::shared_ptr<const Model> model) {
  if (!model->has_base_of(*model_)) return nn::Swap::refused;
  model_.swap(model);  // The swap reads the old model's weights too.
  return swapper_.swap_to(weights_of(*model_));
}

void LoadedTransformer::limit_copies(size_t bytes) {
  const size_t before = swapper_.bytes_of_copies();
  swapper_.limit_copies(device_->traits().maps_weights ? 0 : bytes);
  if (swapper_.bytes_of_copies() < before) device_->pool().trim();
}

}  // namespace upslope
