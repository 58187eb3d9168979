#pragma once

#include "upslope/models/model.h"

namespace upslope::sd3 {

/// Stable Diffusion 3 and 3.5.
Family family();

}  // namespace upslope::sd3
