#pragma once

#include "upslope/core/error.h"

namespace upslope {

class Interrupted : public Error {
 public:
  Interrupted() : Error("interrupted") {}
};

/// Makes the next op, or the next check, throw Interrupted once. Safe in a signal handler.
void request_interrupt() noexcept;

void throw_if_interrupted();

}  // namespace upslope
