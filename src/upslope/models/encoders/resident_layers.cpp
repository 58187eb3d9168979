#include "upslope/models/encoders/resident_layers.h"

#include <fmt/format.h>

#include <algorithm>

namespace upslope {

std::string encoders_identity(const Model& model) {
  const std::vector<std::string> transformers = model.transformer_names();
  const bool has_lora = std::ranges::any_of(model.components(), [&](const auto& component) {
    return std::ranges::count(transformers, component.first) == 0 && component.second->lora_bytes() > 0;
  });
  std::string identity = model.name();
  for (const ModelSource& source : model.sources()) {
    if (has_lora || !source.flag.starts_with("lora"))
      identity += fmt::format("\n{} {} {} {}", source.flag, source.strength, source.digest, source.path.string());
  }
  return identity;
}

/// Takes this thread's tensors from the layers' own segments of the pool, and counts their bytes.
class ResidentLayers::Allocator final : public ExternalAllocator {
 public:
  Allocator(ResidentLayers& layers, Device& device)
      : ExternalAllocator(device), layers_(&layers), pool_(&device.pool()) {}

  std::pair<void*, std::shared_ptr<const void>> allocate(size_t bytes) override {
    void* const data = pool_->allocate(bytes, layers_->own_segments_);
    *layers_->bytes_ += bytes;
    return {data, std::shared_ptr<void>(data, [pool = pool_, total = layers_->bytes_, bytes](void* block) {
              pool->release(block);
              *total -= bytes;
            })};
  }

 private:
  ResidentLayers* layers_;
  MemoryPool* pool_;
};

void ResidentLayers::begin_job(const Model& model, Device& device, Room room) {
  room_ = room;
  room_.spare -= room.spare / 8;  // The pool's segments have gaps.
  components_.clear();
  for (const auto& [name, weights] : model.components()) components_[weights.get()] = name;
  const std::string earlier = std::exchange(identity_, encoders_identity(model));
  const auto must_unload = [&] { return !layers_.empty() && (earlier != identity_ || *bytes_ > room_.spare); };
  if (!must_unload()) return;
  device.stream().synchronize();  // A cancelled job may have left work that reads the layers.
  while (must_unload()) layers_.pop_back();
  device.pool().trim();
}

// Another program, or PyTorch in this one, may have taken memory since the plan's was measured.
bool ResidentLayers::has_room(Device& device) const {
  if (*bytes_ + room_.layer > room_.spare) return false;
  const MemoryPool::Statistics pool = device.pool().statistics();
  return device.free_memory() + (pool.reserved - pool.in_use) >= room_.working + room_.layer;
}

std::shared_ptr<const void> ResidentLayers::get(const nn::Parameters& place, const std::type_info& type,
                                                const std::function<std::shared_ptr<const void>()>& load) {
  const std::string name = fmt::format("{} {} {}", components_.at(&place.source()), place.prefix(), type.name());
  if (const auto found = std::ranges::find(layers_, name, &Layer::name); found != layers_.end()) return found->loaded;
  if (!has_room(place.device())) return load();
  const Allocator allocator(*this, place.device());
  layers_.push_back({name, load()});
  return layers_.back().loaded;
}

}  // namespace upslope
