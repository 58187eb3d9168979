#pragma once

#include "upslope/models/model.h"

namespace upslope::flux {

/// FLUX.1 Fill, which inpaints: each noisy token also has the channels of the masked picture and of the mask.
std::unique_ptr<Model> open_fill(const ModelFiles& files);

}  // namespace upslope::flux
