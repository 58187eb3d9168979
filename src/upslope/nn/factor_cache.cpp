#include "upslope/nn/factor_cache.h"

#include "upslope/nn/matrix.h"

namespace upslope::nn {

Tensor FactorCache::load(const Weight& factor, Placement placement) {
  const auto upload = [&] { return nn::load(factor, *placement.device, placement.dtype); };
  if (!factor.is_plain() || factor.slices().size() != 1) return upload();
  const Weight::Slice& stored = factor.slices()[0];
  const std::tuple key{stored.bytes.data(), stored.bytes.size(), placement.dtype};
  if (const auto found = entries_.find(key); found != entries_.end() && !found->second.memory.expired()) {
    return found->second.values.reshape(factor.shape());
  }
  Tensor values = upload();
  if (values.bytes() > limit_) return values;
  if (bytes_ + values.bytes() > limit_) clear();
  bytes_ += values.bytes();
  Entry& entry = entries_[key];
  if (entry.values) bytes_ -= entry.values.bytes();
  entry = {stored.memory, values};
  return values;
}

void FactorCache::limit(size_t bytes) {
  limit_ = bytes;
  if (bytes_ > limit_) clear();
}

void FactorCache::clear() {
  entries_.clear();
  bytes_ = 0;
}

}  // namespace upslope::nn
