#pragma once

#include "upslope/io/layouts/checkpoint_tables.h"

namespace upslope::qwen_image21 {

CheckpointTables checkpoint_tables();

}  // namespace upslope::qwen_image21
