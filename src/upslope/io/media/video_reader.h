#pragma once

#include <optional>

#include "upslope/io/media/clip_bytes.h"
#include "upslope/io/media/clip_reader.h"

namespace upslope {

/// The properties of a clip in its file, after any rotation is applied.
struct ClipSource {
  int64_t height = 0;
  int64_t width = 0;
  double pixel_aspect = 1;
  double fps = 0;  // 0 if it is unknown
  bool is_transparent = false;
};

struct DecodedClip {
  ClipSource source{};
  /// The clip has up to one frame more than was requested, which shows that the video is longer. Its list of changes
  /// omits those that follow from `source`.
  FittedClip clip{};
  std::string first_error{};  // The decoder went on after this, so the clip may have ended early.
};

/// A video at a path, or else in memory.
struct VideoFile {
  std::filesystem::path path{};
  std::string_view bytes{};
  std::optional<PixelLimits> limits{};  // An untrusted file has these.

  /// Returns the most frames of this size that may be read.
  int64_t most_frames(int64_t height, int64_t width) const;
  void require_within_limits(int64_t frames, int64_t height, int64_t width) const;
};

/// Decodes a video with the ffmpeg program, in SDR and over white. An InputError gives the reason for a failure.
DecodedClip read_video(const std::filesystem::path& path, const ClipFit& fit);
/// Decodes each of a video's frames once, whatever its duration, at its own size and with any alpha.
std::vector<Picture> read_video_frames(const VideoFile& file);

}  // namespace upslope
