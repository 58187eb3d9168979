#pragma once

#include "ranks.h"

namespace upslope::cli {

/// `upslope selftest --num_devices N`, and the same under a launcher.
void selftest_ranks(const Arguments& arguments);

}  // namespace upslope::cli
