#pragma once

#include "upslope/models/family.h"

namespace upslope::flux {

/// FLUX.1 dev, schnell, Kontext and Fill.
Family family();

}  // namespace upslope::flux
