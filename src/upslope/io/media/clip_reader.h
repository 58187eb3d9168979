#pragma once

#include <string>

#include "upslope/io/media/picture.h"

namespace upslope {

/// What a clip is fitted to. The middle of each frame is cut out in this shape, and then scaled.
struct ClipFit {
  int64_t height;
  int64_t width;
  int64_t frames;  // from its start
  int64_t fps;
};

enum class Medium : uint8_t { none, still, video };

/// By the name's ending.
Medium medium_of(const std::filesystem::path& path);

/// One frame of a still, or all the frames asked for. An InputError says why not, but leaves the caller to name the
/// file.
std::vector<Picture> read_clip(const std::filesystem::path& path, const ClipFit& fit);

/// The one in UPSLOPE_FFMPEG, or that was installed with this program, or else on the PATH.
std::string ffmpeg_program();

}  // namespace upslope
