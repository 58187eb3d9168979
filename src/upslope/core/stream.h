#pragma once

#include <cstddef>
#include <memory>

namespace upslope {

/// A point in a stream's work.
class Event {
 public:
  virtual ~Event() = default;
  virtual bool reached() const = 0;
  /// Holds back the host.
  virtual void wait() const = 0;
  /// The device's time from `earlier` to here. Waits for this event.
  virtual double seconds_since(const Event& earlier) const = 0;
};

/// Work that a stream took down instead of running it.
class Graph {
 public:
  virtual ~Graph() = default;
  /// Queues it all on that stream, on the memory that it named then.
  virtual void replay() = 0;
};

/// A queue of device work that runs in order.
class Stream {
 public:
  virtual ~Stream() = default;
  virtual std::unique_ptr<Event> record() = 0;
  /// Holds back this stream's later work, not the host.
  virtual void wait_for(const Event& event) = 0;
  virtual void synchronize() = 0;
  /// `from` may be reused on return.
  virtual void upload(void* to, const void* from, size_t bytes) = 0;
  /// `to` is filled on return.
  virtual void download(void* to, const void* from, size_t bytes) = 0;

  /// False where the device has no graphs. Until end_capture(), there may be kernels but no transfer or event.
  virtual bool begin_capture() { return false; }
  virtual std::unique_ptr<Graph> end_capture() { return nullptr; }
};

/// The stream of a device that does each piece of work before the call returns.
class ImmediateStream : public Stream {
 public:
  std::unique_ptr<Event> record() override;
  void wait_for(const Event& /*event*/) override {}
  void synchronize() override {}
  void upload(void* to, const void* from, size_t bytes) override;
  void download(void* to, const void* from, size_t bytes) override;
};

}  // namespace upslope
