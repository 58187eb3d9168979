#pragma once

#include <algorithm>
#include <string>

#include "upslope/io/media/picture.h"

namespace upslope {

/// The size that a clip is fitted to. Each frame is centre-cropped to this aspect ratio, and then resized.
struct ClipFit {
  int64_t height;
  int64_t width;
  int64_t frames;
  int64_t fps;
  int64_t first_frame = 0;  // Frames are counted at `fps`.
};

/// Returns whether the file's extension is that of a video or an image. Only its contents show which of the two it is.
bool is_clip_or_still(const std::filesystem::path& path);

/// A change that was made to a file's frames to fit them, which is reported to the user.
struct ClipChange {
  std::string kind;    // such as "cropped"
  std::string detail;  // such as "from 1920x1080 to 1872x1080"
};

struct FittedClip {
  std::vector<Picture> frames{};
  bool is_still = false;
  std::vector<ClipChange> changes{};
};

/// Reads one frame of a still image, or all the requested frames of a video. An InputError gives the reason for a
/// failure, but leaves the caller to name the file.
FittedClip read_clip(const std::filesystem::path& path, const ClipFit& fit);

/// The size at which a player shows a clip, and its length.
struct ClipExtent {
  int64_t height;
  int64_t width;
  int64_t frames;
};

/// Counts a clip's frames at `fps`, which decodes all of it. It fails as read_clip() does, and past 100,000 frames.
ClipExtent measure_clip(const std::filesystem::path& path, int64_t fps);

/// A clip that is read whole has at most 4,093 frames, and 500 million pixels in all.
constexpr int64_t most_frames_in_a_clip(int64_t height, int64_t width) {
  return std::min<int64_t>(4093, 500'000'000 / (height * width));
}
void require_clip_within_limits(int64_t frames, int64_t height, int64_t width);

/// Reads every frame of a video, an animation or a still image, at its own size and with any alpha. An InputError gives
/// the reason for a failure, but leaves the caller to name the file.
std::vector<Picture> read_frames(const std::filesystem::path& path);

/// Returns the ffmpeg that UPSLOPE_FFMPEG names, or else the one installed with this program, or else the one on the
/// PATH.
std::string ffmpeg_program();

}  // namespace upslope
