#pragma once

#include <functional>
#include <memory>
#include <string>
#include <typeinfo>
#include <vector>

#include "upslope/models/model.h"

namespace upslope {

/// The layers of a model's encoders that stay on a device between jobs. It keeps as many as it has room for, and the
/// others are loaded for each use.
class ResidentLayers {
 public:
  /// A job's plan, in bytes.
  struct Room {
    size_t weights = 0;  // The transformer takes this much.
    size_t spare = 0;    // The job does not need this much of the device.
    size_t layer = 0;    // No layer takes more than this.
    size_t working = 0;  // The job needs this much beside its weights.
  };

  /// Unloads the layers that are not `model`'s, and those that its job has no room for. Models that differ only in
  /// their LoRAs share the layers of each encoder that those leave alone.
  void begin_job(const Model& model, Device& device, Room room);

  /// Returns the memory that the layers take, with room for the gaps in the pool's segments.
  size_t bytes() const { return *bytes_ + (*bytes_ / 8); }

  /// Returns the layer of this type that is stored at `place`. It calls `load` unless the layer is resident.
  std::shared_ptr<const void> get(const nn::Parameters& place, const std::type_info& type,
                                  const std::function<std::shared_ptr<const void>()>& load);

 private:
  class Allocator;

  struct Layer {
    const WeightSource* weights;
    std::string name;
    std::shared_ptr<const void> loaded;
  };

  bool has_room(Device& device) const;

  std::map<std::string, std::shared_ptr<WeightSource>> components_;  // This keeps the layers' `weights` alive.
  Room room_;
  ImmediateStream own_segments_;  // The pool keeps each stream's blocks apart, so no layer pins the steps' memory.
  std::shared_ptr<size_t> bytes_ = std::make_shared<size_t>(0);
  std::vector<Layer> layers_;
};

/// Returns the result of `load`, which puts an encoder's layer on the device. The layer may be left from an earlier
/// job, so it must depend on nothing but the weights at `place`, and must hold its own copy of any config.
template <class Load, class Layer = std::invoke_result_t<Load>>
std::shared_ptr<const Layer> encoder_layer(const EncodeContext& context, const nn::Parameters& place,
                                           const Load& load) {
  const auto shared = [&] { return std::make_shared<const Layer>(load()); };
  if (context.resident == nullptr) return shared();
  return std::static_pointer_cast<const Layer>(context.resident->get(place, typeid(Layer), shared));
}

}  // namespace upslope
