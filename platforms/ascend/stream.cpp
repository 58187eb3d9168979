#include "ascend/stream.h"

#include <exception>
#include <utility>

#include "ascend/library.h"

namespace upslope::ascend {
namespace {

thread_local std::exception_ptr unreported_fault;

class AscendEvent final : public Event {
 public:
  explicit AscendEvent(int device) : device_(device) {
    call(cann::aclrtCreateEventExWithFlag, &event_,
         cann::event_joins_streams | cann::event_tracks_progress | cann::event_tells_time);
  }
  AscendEvent(const AscendEvent&) = delete;
  AscendEvent& operator=(const AscendEvent&) = delete;
  ~AscendEvent() override { destroy_(event_); }

  static Handle handle_of(const Event& event) { return dynamic_cast<const AscendEvent&>(event).event_; }

  bool reached() const override {
    use_device(device_);  // any thread may ask
    Enum state = 0;
    call(cann::aclrtQueryEventStatus, event_, &state);
    return state == cann::event_reached;
  }

  void wait() const override { call(cann::aclrtSynchronizeEvent, event_); }

  double seconds_since(const Event& earlier) const override {
    wait();
    float milliseconds = 0;
    call(cann::aclrtEventElapsedTime, &milliseconds, handle_of(earlier), event_);
    return milliseconds / 1000.0;
  }

 private:
  Status (*destroy_)(Handle) = need(cann::aclrtDestroyEvent);
  int device_;
  Handle event_ = nullptr;
};

class AscendGraph final : public Graph {
 public:
  explicit AscendGraph(const AscendStream& stream) : stream_(&stream) {
    call(cann::aclmdlRICaptureEnd, stream.handle(), &graph_);
  }
  AscendGraph(const AscendGraph&) = delete;
  AscendGraph& operator=(const AscendGraph&) = delete;
  ~AscendGraph() override {
    drain_device();  // a replay may still be queued
    destroy_(graph_);
  }

  void replay() override { call(cann::aclmdlRIExecuteAsync, graph_, stream_->handle()); }

 private:
  Status (*destroy_)(Handle) = need(cann::aclmdlRIDestroy);
  const AscendStream* stream_;
  Handle graph_ = nullptr;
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
  auto event = std::make_unique<AscendEvent>(device_);
  call(cann::aclrtRecordEvent, AscendEvent::handle_of(*event), stream);
  return event;
}

void AscendStream::wait_for(const Event& event) {
  call(cann::aclrtStreamWaitEvent, handle(), AscendEvent::handle_of(event));
}

void AscendStream::synchronize() {
  if (unreported_fault) std::rethrow_exception(std::exchange(unreported_fault, nullptr));
  call(cann::aclrtSynchronizeStream, handle());
}

// The relaxed mode lets the pool ask for memory meanwhile.
bool AscendStream::begin_capture() {
  if (find_symbol(cann::aclmdlRICaptureBegin.name) == nullptr) return false;
  call(cann::aclmdlRICaptureBegin, handle(), cann::relaxed_capture);
  return true;
}

std::unique_ptr<Graph> AscendStream::end_capture() { return std::make_unique<AscendGraph>(*this); }

void* AscendStream::pin(size_t bytes) {
  use_device(device_);
  void* memory = nullptr;
  call(cann::aclrtMallocHost, &memory, bytes);
  return memory;
}

void AscendStream::queue_copy(void* to, const void* from, size_t bytes, Direction direction) {
  call(cann::aclrtMemcpyAsync, to, bytes, from, bytes,
       direction == Direction::to_device ? cann::to_device : cann::to_host, handle());
}

}  // namespace upslope::ascend
