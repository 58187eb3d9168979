#pragma once

#include <cstddef>

#include "ascend/cann.h"
#include "upslope/core/stream.h"

namespace upslope::ascend {

/// Gives this thread the device's context, which every other call needs.
void use_device(int index);

/// Waits for the thread's device, where nothing may be thrown. CANN may tell of a fault only once, so one that shows
/// here is kept for the thread's next wait on a stream.
void drain_device() noexcept;

class AscendStream final : public Stream {
 public:
  explicit AscendStream(int device);

  /// Makes the stream's device the thread's current one too.
  Handle handle() const;

  std::unique_ptr<Event> record() override;
  void wait_for(const Event& event) override;
  void synchronize() override;
  void upload(void* to, const void* from, size_t bytes) override;
  void download(void* to, const void* from, size_t bytes) override;

 private:
  /// Pinned memory that no queued copy still uses. CANN queues a copy only to or from such memory.
  std::byte* stage(size_t bytes);

  int device_;
  Handle stream_ = nullptr;
  void* staging_ = nullptr;
  size_t staged_ = 0;
};

}  // namespace upslope::ascend
