#pragma once

#include "upslope/io/formats/stored_tensor.h"

namespace upslope {

/// Moves the scales and the marker of each quantised layer into its weight, which then has the type and the shape of
/// its values. An InputError names a way of quantising that Upslope does not read.
void join_scales(StoredTensors& tensors);

}  // namespace upslope
