#include "upslope/models/encoders/resident_layers.h"

#include <fmt/format.h>

#include <algorithm>

namespace upslope {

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
  const auto is_foreign = [&](const Layer& layer) {
    return std::ranges::none_of(model.components(), [&](const auto& own) { return own.second.get() == layer.weights; });
  };
  if (bytes() > room_.spare || std::ranges::any_of(layers_, is_foreign)) {
    device.stream().synchronize();  // A cancelled job may have left work that reads the layers.
    std::erase_if(layers_, is_foreign);
    while (!layers_.empty() && bytes() > room_.spare) layers_.pop_back();
    device.pool().trim();
  }
  components_ = model.components();
}

// Another program, or PyTorch in this one, may have taken memory since the plan's was measured.
bool ResidentLayers::has_room(Device& device) const {
  if (bytes() + room_.layer > room_.spare) return false;
  const MemoryPool::Statistics pool = device.pool().statistics();
  return device.free_memory() + (pool.reserved - pool.in_use) >= room_.working + room_.layer;
}

std::shared_ptr<const void> ResidentLayers::get(const nn::Parameters& place, const std::type_info& type,
                                                const std::function<std::shared_ptr<const void>()>& load) {
  const std::string name = fmt::format("{} {}", place.prefix(), type.name());
  const auto is_wanted = [&](const Layer& layer) { return layer.weights == &place.source() && layer.name == name; };
  if (const auto found = std::ranges::find_if(layers_, is_wanted); found != layers_.end()) return found->loaded;
  if (!has_room(place.device())) return load();
  // The layers cannot reuse what the pool has cached for a larger job, and both together may not fit.
  MemoryPool& pool = place.device().pool();
  if (pool.statistics().reserved > room_.weights + room_.working + room_.spare) pool.trim();
  const Allocator allocator(*this, place.device());
  layers_.push_back({&place.source(), name, load()});
  return layers_.back().loaded;
}

}  // namespace upslope
