#pragma once

// The latents through which Wan's variants see a job's pictures and clips. Each is fp32 [1, channels, frames, height,
// width].

#include "upslope/models/model.h"

namespace upslope::wan {

/// Returns the mode of the VAE's posterior.
using Encode = std::function<Tensor(const Frames&)>;

/// Returns what image-to-video adds to the latents' channels: a mask of the given frames, and the latents of a clip
/// that is mid-grey but for `image` and any `last_image`.
Tensor frame_condition(const Inputs& inputs, const Settings& settings, const Geometry& geometry, const Encode& encode);

/// Puts that mask before the channels of the clip's latents.
Tensor with_frame_mask(const Tensor& latents, const Geometry& geometry, bool has_last_frame);

/// Returns VACE's control (Jiang et al. 2025). Its channels are the latents of the inactive video, which the mask
/// keeps, those of the reactive video, which it repaints, and the mask. The references are its first frames. It has
/// fewer frames than the job's latents if `video` is too short.
Tensor vace_condition(const Inputs& inputs, const Settings& settings, const Geometry& geometry, const Encode& encode,
                      const EncodeContext& context);

}  // namespace upslope::wan
