#pragma once

// Prepares pictures and masks for a VAE on the host, as diffusers' VaeImageProcessor does.

#include <span>

#include "upslope/models/image_size.h"
#include "upslope/models/vae/vae.h"

namespace upslope {

/// Returns a picture's values [height, width, channels], from -1 to 1. A fourth channel is its alpha.
std::vector<float> pixel_values(const Picture& picture, int64_t channels = 3);

/// Stretches pictures to `size` with Lanczos' filter, each when it is first read. They must outlive the result.
Frames frames_of(std::span<const Picture> pictures, ImageSize size, int64_t channels = 3);

/// Stretches a mask to `size`, and returns values [height, width]: 1 where it is at least mid-grey, and else 0.
std::vector<float> binary_mask(const Picture& mask, ImageSize size);

/// Resizes values [height, width, any channels] as PyTorch's interpolate() does in these modes, with no antialiasing.
std::vector<float> interpolate_nearest(std::span<const float> values, ImageSize from, ImageSize to);
std::vector<float> interpolate_bilinear(std::span<const float> values, ImageSize from, ImageSize to);

}  // namespace upslope
