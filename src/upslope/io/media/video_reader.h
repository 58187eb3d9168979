#pragma once

#include "upslope/io/media/clip_reader.h"

namespace upslope {

/// A clip as it is stored, once it is upright.
struct ClipSource {
  int64_t height = 0;
  int64_t width = 0;
  double pixel_aspect = 1;
  double fps = 0;  // 0 where it is unknown
  bool is_transparent = false;
};

struct DecodedClip {
  ClipSource source{};
  /// With up to one frame more than was asked for, which tells that there are more. Its changes leave out what
  /// `source` tells.
  FittedClip clip{};
};

/// Through the ffmpeg program, in SDR and over white. An InputError says why not.
DecodedClip read_video(const std::filesystem::path& path, const ClipFit& fit);

}  // namespace upslope
