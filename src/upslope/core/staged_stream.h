#pragma once

#include <array>
#include <cstdint>

#include "upslope/core/stream.h"

namespace upslope {

/// A card's stream, whose transfers are staged through a ring of pinned buffers. Several threads fill one buffer while
/// the card reads another, so that a mapped file uploads at the link's full speed.
class StagedStream : public Stream {
 public:
  enum class Direction : uint8_t { to_device, to_host };
  static constexpr int64_t pinned_alignment = 64;

  void upload(void* to, const void* from, size_t bytes) final;
  void download(void* to, const void* from, size_t bytes) final;

  /// Allocates pinned memory, which needs no staging. Freeing it waits for this stream.
  std::shared_ptr<void> pinned_buffer(size_t bytes);
  /// Queues a copy between the card and aligned, pinned memory, and does not wait for it.
  virtual void queue_copy(void* to, const void* from, size_t bytes, Direction direction) = 0;

 private:
  static constexpr size_t slot_bytes = size_t{32} << 20;

  virtual void* pin(size_t bytes) = 0;
  virtual void unpin(void* memory) noexcept = 0;

  /// Returns pinned memory that no queued copy still uses.
  std::byte* stage(size_t bytes);

  struct Slot {
    std::byte* memory = nullptr;  // It is never freed.
    std::unique_ptr<Event> drained;
  };

  std::array<Slot, 3> slots_;
  size_t slot_ = 0;
  size_t used_ = 0;  // The bytes used in the current slot.
};

}  // namespace upslope
