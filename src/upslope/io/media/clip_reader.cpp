#include "upslope/io/media/clip_reader.h"

#include <algorithm>
#include <set>

#include "upslope/core/error.h"
#include "upslope/io/media/subprocess.h"

namespace upslope {
namespace {

Picture middle_of(const Picture& whole, const ClipFit& fit) {
  Picture part{.height = std::clamp<int64_t>(whole.width * fit.height / fit.width, 1, whole.height),
               .width = std::clamp<int64_t>(whole.height * fit.width / fit.height, 1, whole.width)};
  for (int64_t y = 0; y < part.height; ++y) {
    const int64_t start = ((y + ((whole.height - part.height) / 2)) * whole.width) + ((whole.width - part.width) / 2);
    const auto row = whole.pixels.begin() + (3 * start);
    part.pixels.insert(part.pixels.end(), row, row + (3 * part.width));
  }
  return part;
}

Picture read_still(const std::filesystem::path& path, const ClipFit& fit) {
  try {
    return resize(middle_of(read_picture(path), fit), fit.height, fit.width, Resampling::lanczos);
  } catch (const InputError& error) {
    const std::string_view message = error.what();
    const std::string subject = "--image " + path.string();
    throw InputError("it{}", message.starts_with(subject) ? message.substr(subject.size()) : message);
  }
}

Subprocess::Outcome decode_video(const std::filesystem::path& path, const ClipFit& fit) {
  const std::string filters = fmt::format(
      "fps={0}:start_time=0,format=rgb24,crop='max(1,min(iw,ih*{1}/{2}/sar))':'max(1,min(ih,iw*sar*{2}/{1}))',"
      "scale={1}:{2}:flags=lanczos+accurate_rnd",
      fit.fps, fit.width, fit.height);
  try {
    // Only containers are read: a playlist under a video's name could lead to other files, or to the network.
    // clang-format off
    return Subprocess({ffmpeg_program(), "-v", "error", "-nostdin", "-protocol_whitelist", "file",
                       "-format_whitelist", "mov,matroska,avi,gif,mpeg,mpegts,flv,ogg,asf",
                       "-i", "file:" + path.string(), "-an", "-sn", "-vf", filters,
                       "-frames:v", std::to_string(fit.frames), "-f", "rawvideo", "-pix_fmt", "rgb24", "pipe:1"})
        .finish();
    // clang-format on
  } catch (const std::system_error& error) {
    throw Error(
        "reading videos needs the ffmpeg program, but {} does not start: {}. Install it, or name one in "
        "UPSLOPE_FFMPEG",
        ffmpeg_program(), error.what());
  }
}

}  // namespace

Medium medium_of(const std::filesystem::path& path) {
  // Some of these stills cannot be read. They count so that the user is told.
  static const std::set<std::string> stills{".png", ".jpg",  ".jpeg", ".webp", ".bmp",
                                            ".tif", ".tiff", ".heic", ".avif"};
  static const std::set<std::string> videos{".mp4", ".m4v",  ".mov", ".mkv", ".webm", ".avi", ".gif",
                                            ".mpg", ".mpeg", ".ts",  ".mts", ".flv",  ".ogv", ".wmv"};
  std::string ending = path.extension();
  std::ranges::transform(ending, ending.begin(), [](unsigned char c) { return std::tolower(c); });
  if (stills.contains(ending)) return Medium::still;
  return videos.contains(ending) ? Medium::video : Medium::none;
}

std::vector<Picture> read_clip(const std::filesystem::path& path, const ClipFit& fit) {
  std::error_code unreadable;
  require_input(std::filesystem::is_regular_file(path, unreadable), "there is no such file");
  if (medium_of(path) == Medium::still) return {read_still(path, fit)};

  const auto [status, pixels, errors] = decode_video(path, fit);
  const int64_t frame_bytes = fit.height * fit.width * 3;
  const int64_t found = std::ssize(pixels) / frame_bytes;
  require_input(status == 0 && (found == fit.frames || errors.empty()), "ffmpeg cannot read it: {:.200}",
                errors.substr(0, errors.find('\n')));
  require_input(found == fit.frames, "it is too short, with {} frames at {} fps where --num_frames is {}", found,
                fit.fps, fit.frames);
  std::vector<Picture> frames;
  frames.reserve(static_cast<size_t>(found));
  for (auto start = pixels.begin(); std::ssize(frames) < found; start += frame_bytes) {
    frames.push_back({fit.height, fit.width, {start, start + frame_bytes}});
  }
  return frames;
}

}  // namespace upslope
