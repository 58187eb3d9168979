#include "upslope/nn/blocks.h"

#include <cmath>

#include "upslope/core/copy.h"

namespace upslope::nn {
namespace {

bool is_in_even_share(int64_t index, double share) {
  return std::ceil(static_cast<double>(index + 1) * share) > std::ceil(static_cast<double>(index) * share);
}

}  // namespace

Parameters BlockOffloader::for_blocks(const Parameters& all, bool rarely_used) const {
  const Parameters own = options_.group == nullptr ? all : all.sharded_across(*options_.group);
  return rarely_used ? own : own.quantized(options_.quantized);
}

bool BlockOffloader::keeps(int64_t index) const { return is_in_even_share(index, options_.share); }

bool BlockOffloader::unpacks(int64_t index) const { return is_in_even_share(index, options_.unpacked_share); }

void BlockOffloader::count_block() const {
  if (options_.on_block) options_.on_block();
}

void BlockOffloader::in_stage_order(const Tensor& x, const std::function<Tensor(const Tensor&)>& work) const {
  Communicator* const stages = options_.stages;
  const int stage = stages == nullptr ? 0 : stages->rank();
  const Tensor input = stage == 0 ? x : Tensor(x.spec(), x.device());
  if (stage > 0) stages->exchange({}, {{input, stage - 1}}).wait();
  const Tensor output = contiguous(work(input));
  if (stages != nullptr && stage + 1 < stages->size()) stages->exchange({{output, stage + 1}}, {}).wait();
}

const void* BlockOffloader::fetch(Device& device, const std::function<std::shared_ptr<const void>()>& make) {
  Stream& compute = device.stream();
  Stream& copying = device.copy_stream();
  // The new block reuses the older block's memory, so the copy waits for the work queued before the previous fetch.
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
