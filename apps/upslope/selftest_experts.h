#pragma once

#include "upslope/core/cross_check.h"

namespace upslope::cli {

/// One rank's expert layer against the CPU's, in each form of weights. It is compared whole, since one int8 step of
/// difference in a kernel's result is no error.
std::vector<CrossCheck::Row> check_expert_layer(Device& device, bool is_small);

}  // namespace upslope::cli
