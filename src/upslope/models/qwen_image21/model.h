#pragma once

#include "upslope/models/family.h"

namespace upslope::qwen_image21 {

/// Qwen-Image-2.1 and its Turbo, which make and edit pictures with alpha.
Family family();

}  // namespace upslope::qwen_image21
