#pragma once

#include <map>

#include "upslope/core/device.h"

namespace upslope::nn {

/// Keeps LoRAs' factors on a device, so that a LoRA which comes back, at any strength, is not uploaded again. A cache
/// that is full starts again from empty.
class FactorCache {
 public:
  /// Returns what nn::load() would. The result must not be changed.
  Tensor load(const Weight& factor, Placement placement);
  void limit(size_t bytes);
  size_t bytes() const { return bytes_; }

 private:
  struct Entry {
    std::weak_ptr<const HostMemory> memory;  // Once this is gone, its addresses may hold other values.
    Tensor values;
  };

  void clear();

  std::map<std::tuple<const std::byte*, size_t, DType>, Entry> entries_;
  size_t bytes_ = 0;
  size_t limit_ = 0;
};

}  // namespace upslope::nn
