#pragma once

#include "upslope/models/family.h"

namespace upslope::qwen_image {

/// Qwen-Image, and its editing models: Qwen-Image-Edit, Edit-2509 and Edit-2511.
Family family();

}  // namespace upslope::qwen_image
