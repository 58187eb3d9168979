#pragma once

#include <string_view>

#include "upslope/io/media/picture.h"

namespace upslope {

/// The most that a file from an untrusted source may decode to.
struct PixelLimits {
  int64_t in_a_frame;
  int64_t in_all;
};

/// Does what read_frames() does, for an untrusted file that is held in memory. ffmpeg gets it under no name, and has
/// five minutes of processor time.
std::vector<Picture> decode_frames(std::string_view bytes, PixelLimits limits);

}  // namespace upslope
