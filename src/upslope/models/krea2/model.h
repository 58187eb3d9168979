#pragma once

#include "upslope/models/family.h"

namespace upslope::krea2 {

/// Krea 2 Raw and Turbo.
Family family();

}  // namespace upslope::krea2
