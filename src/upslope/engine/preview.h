#pragma once

#include "upslope/io/media/picture.h"
#include "upslope/models/decoder.h"

namespace upslope {

/// Decodes the first frame from subsampled latents, so that a preview costs little beside a step. Alpha shows as white.
Picture preview_of(const Tensor& latents, const Decoder& decoder);

}  // namespace upslope
