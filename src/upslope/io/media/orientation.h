#pragma once

#include <string_view>

#include "upslope/io/media/picture.h"

namespace upslope {

/// TIFF's number for how a picture is stored, from EXIF or else from XMP. 1, upright, where neither can be read.
int orientation(std::string_view exif, std::string_view xmp);

Picture turn_upright(Picture picture, int orientation);

}  // namespace upslope
