#include "upslope/core/cancellation.h"

#include <utility>

#include "upslope/core/interrupt.h"

namespace upslope {
namespace {
thread_local const CancellationScope* innermost_cancellation = nullptr;
}

CancellationScope::CancellationScope(std::function<void()> check)
    : check_(std::move(check)), outer_(std::exchange(innermost_cancellation, this)) {}

CancellationScope::~CancellationScope() { innermost_cancellation = outer_; }

void CancellationScope::poll() {
  throw_if_interrupted();
  if (innermost_cancellation != nullptr) innermost_cancellation->check_();
}

}  // namespace upslope
