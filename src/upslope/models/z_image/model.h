#pragma once

#include "upslope/models/family.h"

namespace upslope::z_image {

/// Z-Image and Z-Image-Turbo.
Family family();

}  // namespace upslope::z_image
