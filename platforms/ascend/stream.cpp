#include "ascend/stream.h"

#include <exception>
#include <utility>

namespace upslope::ascend {
namespace {

thread_local std::exception_ptr unreported_fault;

class AscendEvent final : public Event {
 public:
  explicit AscendEvent(const AscendStream& stream)
      : stream_(&stream), event_(stream.device(), make(stream), cann::aclrtDestroyEvent) {}

  static Handle handle_of(const Event& event) { return dynamic_cast<const AscendEvent&>(event).event_.get(); }

  bool reached() const override {
    Enum state = 0;
    stream_->call_on_device(cann::aclrtQueryEventStatus, event_.get(), &state);
    return state == cann::event_complete;
  }

  void wait() const override { stream_->call_on_device(cann::aclrtSynchronizeEvent, event_.get()); }

  double seconds_since(const Event& earlier) const override {
    wait();
    float milliseconds = 0;
    stream_->call_on_device(cann::aclrtEventElapsedTime, &milliseconds, handle_of(earlier), event_.get());
    return milliseconds / 1000.0;
  }

 private:
  static Handle make(const AscendStream& stream) {
    Handle event = nullptr;
    stream.call_on_device(cann::aclrtCreateEventExWithFlag, &event,
                          cann::event_sync | cann::event_stream_progress | cann::event_time_line);
    return event;
  }

  const AscendStream* stream_;
  OwnedHandle event_;
};

class AscendGraph final : public Graph {
 public:
  AscendGraph(const AscendStream& stream, Handle graph)
      : stream_(&stream), graph_(stream.device(), graph, cann::aclmdlRIDestroy) {}
  AscendGraph(const AscendGraph&) = delete;
  AscendGraph& operator=(const AscendGraph&) = delete;
  ~AscendGraph() override { synchronize_device_noexcept(stream_->device()); }  // a replay may still be queued

  void replay() override { stream_->call_on_device(cann::aclmdlRIExecuteAsync, graph_.get(), stream_->handle()); }

 private:
  const AscendStream* stream_;
  OwnedHandle graph_;
};

}  // namespace

void synchronize_device_noexcept(int device) noexcept {
  try {
    const DeviceScope scope(device);
    call(cann::aclrtSynchronizeDevice);
  } catch (...) {
    unreported_fault = std::current_exception();
  }
}

// Overflow must give infinity, since saturation would hide it. The mode applies only to streams created after it is
// set.
AscendStream::AscendStream(int device) : device_(device) {
  call_on_device(cann::aclrtSetDeviceSatMode, cann::overflow_mode_infnan);
  call_on_device(cann::aclrtCreateStream, &stream_);
  owned_.emplace(device, stream_, cann::aclrtDestroyStream);
}

std::unique_ptr<Event> AscendStream::record() {
  auto event = std::make_unique<AscendEvent>(*this);
  call_on_device(cann::aclrtRecordEvent, AscendEvent::handle_of(*event), stream_);
  return event;
}

void AscendStream::wait_for(const Event& event) {
  call_on_device(cann::aclrtStreamWaitEvent, stream_, AscendEvent::handle_of(event));
}

void AscendStream::synchronize() {
  if (unreported_fault) std::rethrow_exception(std::exchange(unreported_fault, nullptr));
  call_on_device(cann::aclrtSynchronizeStream, stream_);
}

// The relaxed capture mode lets the memory pool allocate during the capture.
bool AscendStream::begin_capture() {
  if (find_symbol(cann::aclmdlRICaptureBegin.name) == nullptr) return false;
  call_on_device(cann::aclmdlRICaptureBegin, stream_, cann::relaxed_capture);
  return true;
}

std::unique_ptr<Graph> AscendStream::end_capture() {
  Handle graph = nullptr;
  call_on_device(cann::aclmdlRICaptureEnd, stream_, &graph);
  return std::make_unique<AscendGraph>(*this, graph);
}

void* AscendStream::pin(size_t bytes) {
  void* memory = nullptr;
  call_on_device(cann::aclrtMallocHost, &memory, bytes);
  return memory;
}

void AscendStream::unpin(void* memory) noexcept {
  try {
    call_on_device(cann::aclrtSynchronizeStream, stream_);
    call_on_device(cann::aclrtFreeHost, memory);
  } catch (...) {
    unreported_fault = std::current_exception();
  }
}

void AscendStream::queue_copy(void* to, const void* from, size_t bytes, Direction direction) {
  call_on_device(cann::aclrtMemcpyAsync, to, bytes, from, bytes,
                 direction == Direction::to_device ? cann::to_device : cann::to_host, stream_);
}

}  // namespace upslope::ascend
