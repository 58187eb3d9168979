#pragma once

#include "upslope/io/layouts/checkpoint_tables.h"

namespace upslope::flux2 {

/// How to read FLUX.2 klein's checkpoints.
CheckpointTables checkpoint_tables();

}  // namespace upslope::flux2
