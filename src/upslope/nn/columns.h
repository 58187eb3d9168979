#pragma once

#include "upslope/core/device.h"
#include "upslope/parallel/range.h"

namespace upslope::nn {

/// A matrix's `columns`, side by side, copied out of their file for use on `device`. Packed values stay packed, unless
/// a cut goes through their blocks.
Weight columns_of(const Weight& weight, std::span<const Range> columns, const Device& device);

}  // namespace upslope::nn
