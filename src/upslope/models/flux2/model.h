#pragma once

#include "upslope/models/family.h"

namespace upslope::flux2 {

/// FLUX.2 klein 4B and 9B, distilled and base.
Family family();

}  // namespace upslope::flux2
