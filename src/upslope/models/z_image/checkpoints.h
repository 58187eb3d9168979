#pragma once

#include "upslope/io/layouts/checkpoint_tables.h"

namespace upslope::z_image {

/// How to read Z-Image's checkpoints.
CheckpointTables checkpoint_tables();

}  // namespace upslope::z_image
