#pragma once

#include "upslope/io/layouts/checkpoint_tables.h"

namespace upslope::krea2 {

/// How to read Krea 2's checkpoints.
CheckpointTables checkpoint_tables();

}  // namespace upslope::krea2
