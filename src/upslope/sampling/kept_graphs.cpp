#include "upslope/sampling/kept_graphs.h"

#include <algorithm>

#include "upslope/core/copy.h"
#include "upslope/io/json.h"

namespace upslope {
namespace {

/// Takes this thread's tensors from the pool as usual, and remembers them.
class AllocationLog final : public ExternalAllocator {
 public:
  explicit AllocationLog(Device& device) : ExternalAllocator(device), device_(&device) {}

  std::pair<void*, std::shared_ptr<const void>> allocate(size_t bytes) override {
    MemoryPool& pool = device_->pool();
    const std::shared_ptr<void> block(pool.allocate(bytes, device_->stream()),
                                      [&pool](void* data) { pool.release(data); });
    blocks_.emplace_back(block, static_cast<int64_t>(bytes));
    return {block.get(), block};
  }

  /// Returns the bytes of each tensor that is still in use.
  std::vector<Tensor> alive() const {
    std::vector<Tensor> memory;
    for (const auto& [weak, bytes] : blocks_) {
      if (const std::shared_ptr<void> block = weak.lock())
        memory.emplace_back(Spec{{bytes}, DType::u8}, *device_, block.get(), block);
    }
    return memory;
  }

 private:
  Device* device_;
  std::vector<std::pair<std::weak_ptr<void>, int64_t>> blocks_;
};

bool is_same_sequence(const SequenceLayout& a, const SequenceLayout& b) {
  return std::ranges::equal(a.segments, b.segments, {}, &Segment::tokens, &Segment::tokens);
}

}  // namespace

void KeptGraphs::begin_prompt(const Settings& settings) {
  Json own = settings;
  for (const char* name : {"prompt", "negative_prompt", "seed"}) own.erase(name);
  if (std::exchange(settings_, own.dump()) != settings_) clear();
}

std::shared_ptr<StageRunner> KeptGraphs::runner(size_t branch, Device& device, const Bind& bind) {
  Kept made;
  {
    const AllocationLog log(device);
    made.runner = bind();
    made.memory = log.alive();
  }
  Kept& kept = kept_[branch];
  if (kept.runner && kept.runner->has_graph() && is_same_sequence(kept.runner->sequence(), made.runner->sequence()) &&
      std::ranges::equal(kept.memory, made.memory, {}, &Tensor::bytes, &Tensor::bytes)) {
    for (size_t i = 0; i < kept.memory.size(); ++i) copy(made.memory[i], kept.memory[i]);
    made.runner->replay_graph_of(kept.runner);
  } else {
    kept = made;
  }
  return made.runner;
}

}  // namespace upslope
