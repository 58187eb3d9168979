#include "upslope/core/stream.h"

#include <cstring>

#include "upslope/core/stopwatch.h"

namespace upslope {
namespace {

class ImmediateEvent final : public Event {
 public:
  bool reached() const override { return true; }
  void wait() const override {}
  double seconds_since(const Event& earlier) const override {
    return time_.seconds_since(dynamic_cast<const ImmediateEvent&>(earlier).time_);
  }

 private:
  Stopwatch time_;
};

}  // namespace

std::unique_ptr<Event> ImmediateStream::record() { return std::make_unique<ImmediateEvent>(); }

void ImmediateStream::upload(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }

void ImmediateStream::download(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }

}  // namespace upslope
