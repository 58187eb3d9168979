#pragma once

#include "upslope/models/family.h"

namespace upslope::flux2 {

/// FLUX.2 klein 4B and 9B, distilled and base.
Family family();

/// Throws an InputError if this model_index.json is that of FLUX.2-dev, which is easily mistaken for klein.
void refuse_dev(const Config& index);

}  // namespace upslope::flux2
