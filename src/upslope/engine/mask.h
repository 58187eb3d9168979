#pragma once

#include "upslope/models/model.h"

namespace upslope {

/// Returns a mask that is white where the picture's alpha is at most `most_alpha`.
Picture mask_of_transparency(const Picture& picture, uint8_t most_alpha);

/// Checks a job's mask against what it masks, and leaves it opaque, and white where it repaints. Throws an OptionError
/// if it does not fit, or if its meaning is in doubt.
void settle_mask(Inputs& inputs, const Model& model, Listener& listener);

}  // namespace upslope
