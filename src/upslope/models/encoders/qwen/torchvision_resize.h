#pragma once

#include "upslope/io/media/picture.h"

namespace upslope::qwen {

/// Gives the same bytes as torchvision's antialiased bicubic resize, which transformers' processors use. Pillow has the
/// same kernel, but keeps more bits of its weights, and may take the axes in the other order.
Picture resize_as_torchvision(const Picture& picture, int64_t height, int64_t width);

}  // namespace upslope::qwen
