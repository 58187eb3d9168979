#include "upslope/core/interrupt.h"

#include <atomic>

namespace upslope {
namespace {
std::atomic<bool> requested{false};
}

void request_interrupt() noexcept { requested = true; }

void throw_if_interrupted() {
  if (requested && requested.exchange(false)) throw Interrupted();
}

}  // namespace upslope
