#pragma once

#include <cstddef>

#include "ascend/cann.h"
#include "upslope/core/staged_stream.h"

namespace upslope::ascend {

/// Gives this thread the device's context, which every other call needs.
void use_device(int index);

/// Waits for the thread's device, where nothing may be thrown. CANN may tell of a fault only once, so one that shows
/// here is kept for the thread's next wait on a stream.
void drain_device() noexcept;

class AscendStream final : public StagedStream {
 public:
  explicit AscendStream(int device);
  AscendStream(int device, Handle adopted) : device_(device), stream_(adopted) {}

  /// Makes the stream's device the thread's current one too.
  Handle handle() const;
  int device() const { return device_; }

  std::unique_ptr<Event> record() override;
  void wait_for(const Event& event) override;
  void synchronize() override;
  bool begin_capture() override;
  std::unique_ptr<Graph> end_capture() override;

 private:
  void* pin(size_t bytes) override;
  void queue_copy(void* to, const void* from, size_t bytes, Direction direction) override;

  int device_;
  Handle stream_ = nullptr;
};

}  // namespace upslope::ascend
