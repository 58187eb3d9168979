#pragma once

// The first steps of every VAE's encoder.

#include "upslope/io/weight_source.h"
#include "upslope/models/vae/vae.h"
#include "upslope/parallel/range.h"

namespace upslope::vae {

/// Throws an InputError unless the weights include an encoder, and the frames' sides are multiples of `multiple`.
void require_encodable(const Frames& frames, int64_t multiple, const WeightSource& weights);

/// Returns some rows of one frame on a device, as [rows, width, channels].
Tensor upload_rows(const Frames& frames, int64_t index, const Range& rows, int64_t channels, Placement placement);

}  // namespace upslope::vae
