#pragma once

#include "upslope/io/layouts/checkpoint_tables.h"

namespace upslope::qwen_image {

/// How to read Qwen-Image's checkpoints and LoRAs.
CheckpointTables checkpoint_tables();

}  // namespace upslope::qwen_image
