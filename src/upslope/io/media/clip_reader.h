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

/// By the name's ending. Whether it moves is told by its contents.
bool is_clip_or_still(const std::filesystem::path& path);

/// Something that was done to a file to make a clip of it.
struct ClipChange {
  std::string kind;    // such as "cropped"
  std::string detail;  // such as "from 1920x1080 to 1872x1080"
};

struct FittedClip {
  std::vector<Picture> frames{};
  bool is_still = false;
  std::vector<ClipChange> changes{};
};

/// One frame of a still, or all the frames asked for. An InputError says why not, but leaves the caller to name the
/// file.
FittedClip read_clip(const std::filesystem::path& path, const ClipFit& fit);

/// The one in UPSLOPE_FFMPEG, or that was installed with this program, or else on the PATH.
std::string ffmpeg_program();

}  // namespace upslope
