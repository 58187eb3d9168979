#pragma once

#include "upslope/io/formats/stored_tensor.h"

namespace upslope {

/// Moves each scale of a scaled fp8 checkpoint into its weight, and drops the markers that come with them.
void join_scales(StoredTensors& tensors);

}  // namespace upslope
