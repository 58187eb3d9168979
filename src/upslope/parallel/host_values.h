#pragma once

// What ranks tell each other from host to host, by way of their devices.

#include <optional>
#include <vector>

#include "upslope/core/communicator.h"
#include "upslope/core/weight.h"

namespace upslope {

/// Every rank's number, in their order.
std::vector<double> from_each(double own, Communicator& group, Device& device);

/// What rank `root` has, in fp32. The others' `values` are passed over.
std::optional<Weight> from_rank(int root, const std::optional<Weight>& values, Communicator& group, Device& device);

}  // namespace upslope
