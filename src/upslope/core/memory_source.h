#pragma once

#include <atomic>
#include <cstddef>

namespace upslope {

/// A driver's allocator, which is slow and may wait for the device.
class MemorySource {
 public:
  static constexpr size_t alignment = 256;

  virtual ~MemorySource() = default;

  /// Throws OutOfMemory, in the driver's words, where there is no room.
  virtual void* allocate(size_t bytes) = 0;
  /// Lets queued work that uses the memory finish first.
  virtual void release(void* data) noexcept = 0;
  /// The room that the device's kernels need for a tensor of this size.
  virtual size_t padded(size_t bytes) const { return bytes; }

  virtual size_t free_bytes() = 0;
  /// The most that was in use so far, by everything that can be measured: libraries and the driver too.
  virtual size_t peak_bytes() = 0;
};

/// The memory of a card, measured over the whole of it.
class CardMemorySource : public MemorySource {
 public:
  void release(void* data) noexcept final;
  size_t free_bytes() final { return measure().free; }
  size_t peak_bytes() final;

 protected:
  struct Usage {
    size_t free;
    size_t total;
  };

 private:
  virtual Usage usage() = 0;
  virtual void free_when_idle(void* data) = 0;
  Usage measure();

  std::atomic<size_t> peak_ = 0;
};

}  // namespace upslope
