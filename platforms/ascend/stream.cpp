#include "ascend/stream.h"

#include <algorithm>
#include <cstring>
#include <exception>
#include <utility>

#include "ascend/library.h"
#include "upslope/core/shape.h"

namespace upslope::ascend {
namespace {

constexpr size_t staging_bytes = size_t{32} << 20;
constexpr int64_t staging_alignment = 64;

thread_local std::exception_ptr unreported_fault;

class AscendEvent final : public Event {
 public:
  AscendEvent() {
    call(cann::aclrtCreateEventExWithFlag, &event_,
         cann::event_joins_streams | cann::event_tracks_progress | cann::event_tells_time);
  }
  AscendEvent(const AscendEvent&) = delete;
  AscendEvent& operator=(const AscendEvent&) = delete;
  ~AscendEvent() override { destroy_(event_); }

  static Handle handle_of(const Event& event) { return dynamic_cast<const AscendEvent&>(event).event_; }

  bool reached() const override {
    Enum state = 0;
    call(cann::aclrtQueryEventStatus, event_, &state);
    return state == cann::event_reached;
  }

  double seconds_since(const Event& earlier) const override {
    call(cann::aclrtSynchronizeEvent, event_);
    float milliseconds = 0;
    call(cann::aclrtEventElapsedTime, &milliseconds, handle_of(earlier), event_);
    return milliseconds / 1000.0;
  }

 private:
  Status (*destroy_)(Handle) = need(cann::aclrtDestroyEvent);
  Handle event_ = nullptr;
};

}  // namespace

void use_device(int index) {
  thread_local int current = -1;  // CANN counts these calls, so make one only for a change
  if (index != current) call(cann::aclrtSetDevice, index);
  current = index;
}

void drain_device() noexcept {
  try {
    call(cann::aclrtSynchronizeDevice);
  } catch (...) {
    unreported_fault = std::current_exception();
  }
}

AscendStream::AscendStream(int device) : device_(device) {
  use_device(device);
  call(cann::aclrtCreateStream, &stream_);
}

Handle AscendStream::handle() const {
  use_device(device_);
  return stream_;
}

std::unique_ptr<Event> AscendStream::record() {
  Handle stream = handle();
  auto event = std::make_unique<AscendEvent>();
  call(cann::aclrtRecordEvent, AscendEvent::handle_of(*event), stream);
  return event;
}

void AscendStream::wait_for(const Event& event) {
  call(cann::aclrtStreamWaitEvent, handle(), AscendEvent::handle_of(event));
}

void AscendStream::synchronize() {
  if (unreported_fault) std::rethrow_exception(std::exchange(unreported_fault, nullptr));
  call(cann::aclrtSynchronizeStream, handle());
  staged_ = 0;
}

std::byte* AscendStream::stage(size_t bytes) {
  use_device(device_);
  if (staging_ == nullptr) call(cann::aclrtMallocHost, &staging_, staging_bytes);
  if (staged_ + bytes > staging_bytes) synchronize();
  std::byte* place = static_cast<std::byte*>(staging_) + staged_;
  staged_ += round_up(static_cast<int64_t>(bytes), staging_alignment);
  return place;
}

void AscendStream::upload(void* to, const void* from, size_t bytes) {
  for (size_t done = 0; done < bytes; done += staging_bytes) {
    const size_t part = std::min(staging_bytes, bytes - done);
    std::byte* pinned = stage(part);
    std::memcpy(pinned, static_cast<const std::byte*>(from) + done, part);
    call(cann::aclrtMemcpyAsync, static_cast<std::byte*>(to) + done, part, pinned, part, cann::to_device, stream_);
  }
}

void AscendStream::download(void* to, const void* from, size_t bytes) {
  for (size_t done = 0; done < bytes; done += staging_bytes) {
    const size_t part = std::min(staging_bytes, bytes - done);
    std::byte* pinned = stage(part);
    call(cann::aclrtMemcpyAsync, pinned, part, static_cast<const std::byte*>(from) + done, part, cann::to_host,
         stream_);
    synchronize();
    std::memcpy(static_cast<std::byte*>(to) + done, pinned, part);
  }
}

}  // namespace upslope::ascend
