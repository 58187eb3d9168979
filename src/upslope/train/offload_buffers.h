#pragma once

#include <memory>
#include <span>
#include <vector>

#include "upslope/core/device.h"
#include "upslope/core/staged_stream.h"

namespace upslope::train {

/// The host memory of a card's offloaded activations, with one buffer for each block that is reused from step to step.
///
/// The buffers are pinned up to a limit, so the host neither waits for a transfer nor copies its bytes. Pinned memory
/// is scarce, so any beyond that are pageable. Only long sequences need those, and their blocks are slow enough to hide
/// it.
class OffloadBuffers {
 public:
  explicit OffloadBuffers(Device& device, size_t most_pinned = size_t{4} << 30)
      : device_(&device), most_pinned_(most_pinned) {}

  /// These two queue copies of contiguous tensors on the copy stream. The caller orders that with the compute.
  void store(size_t block, std::span<const Tensor> tensors);
  void load(size_t block, std::span<const Tensor> tensors);

 private:
  struct Buffer {
    std::shared_ptr<void> memory;
    size_t bytes = 0;
    bool is_pinned = false;
  };

  StagedStream& stream() const { return dynamic_cast<StagedStream&>(device_->copy_stream()); }
  Buffer allocate(size_t bytes) const;
  void transfer(const Buffer& buffer, std::span<const Tensor> tensors, StagedStream::Direction direction) const;

  Device* device_;
  size_t most_pinned_;
  std::vector<Buffer> buffers_;
};

}  // namespace upslope::train
