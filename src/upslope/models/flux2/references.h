#pragma once

// How FLUX.2's pipelines prepare their pictures. `multiple` is the side of a token in pixels.

#include "upslope/models/image_size.h"

namespace upslope::flux2 {

/// Returns a picture's size, scaled down to at most 1024² pixels.
ImageSize within_megapixel(const Picture& picture);
/// Resizes a picture to within_megapixel().
Picture scaled_down(const Picture& picture);

/// Scales a reference down, and crops it to whole tokens.
Picture as_reference(const Picture& picture, int64_t multiple);
/// Throws an OptionError if a picture is too small or too narrow to be a reference.
void require_usable_reference(const Picture& picture, int64_t multiple);

}  // namespace upslope::flux2
