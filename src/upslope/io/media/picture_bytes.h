#pragma once

// Pictures whose files are in memory.

#include <string>
#include <string_view>

#include "upslope/io/media/picture.h"

namespace upslope {

/// As read_picture(), with messages that name `origin`.
Picture decode_picture(std::string_view bytes, std::string_view origin, int64_t most_pixels);

std::string encode_png(const Picture& picture);

}  // namespace upslope
