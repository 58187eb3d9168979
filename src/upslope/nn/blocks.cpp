#include "upslope/nn/blocks.h"

#include <cmath>

namespace upslope::nn {

bool Residency::keeps(int64_t index) const {
  return std::ceil(static_cast<double>(index + 1) * share_) > std::ceil(static_cast<double>(index) * share_);
}

void Residency::count_block() const {
  if (on_block_) on_block_();
}

const void* Residency::fetch(Device& device, const std::function<std::shared_ptr<const void>()>& make) {
  Stream& compute = device.stream();
  Stream& copying = device.copy_stream();
  // The new block takes the older one's memory, once the work that was queued before the last fetch is done.
  std::unique_ptr<Event> newer_done = compute.record();
  copying.wait_for(older_done_ ? *older_done_ : *newer_done);
  older_done_ = std::move(newer_done);
  fetched_[0] = std::move(fetched_[1]);
  {
    const StreamScope scope(device, copying);
    fetched_[1] = make();
  }
  compute.wait_for(*copying.record());
  return fetched_[1].get();
}

}  // namespace upslope::nn
