#pragma once

#include <cstddef>
#include <optional>

#include "ascend/context.h"
#include "ascend/library.h"
#include "upslope/core/staged_stream.h"

namespace upslope::ascend {

/// Waits for the device, for callers that must not throw. CANN may report a fault only once, so a fault seen here is
/// thrown by this thread's next AscendStream::synchronize.
void synchronize_device_noexcept(int device) noexcept;

class AscendStream final : public StagedStream {
 public:
  explicit AscendStream(int device);
  AscendStream(int device, Handle adopted) : device_(device), stream_(adopted) {}

  Handle handle() const { return stream_; }
  int device() const { return device_; }

  /// Calls a CANN function with this stream's device selected.
  template <class Signature, class... Arguments>
  void call_on_device(Function<Signature> function, Arguments... arguments) const {
    const DeviceScope scope(device_);
    call(function, arguments...);
  }

  std::unique_ptr<Event> record() override;
  void wait_for(const Event& event) override;
  void synchronize() override;
  bool begin_capture() override;
  std::unique_ptr<Graph> end_capture() override;
  void queue_copy(void* to, const void* from, size_t bytes, Direction direction) override;

 private:
  void* pin(size_t bytes) override;
  void unpin(void* memory) noexcept override;

  int device_;
  Handle stream_ = nullptr;
  std::optional<OwnedHandle> owned_;  // empty for a stream that PyTorch owns
};

}  // namespace upslope::ascend
