#include "upslope/io/media/clip_reader.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <set>

#include "upslope/core/error.h"
#include "upslope/io/media/decoders.h"
#include "upslope/io/media/orientation.h"
#include "upslope/io/media/picture_bytes.h"
#include "upslope/io/media/video_reader.h"

namespace upslope {
namespace {

std::string lowercase_extension(const std::filesystem::path& path) {
  std::string extension = path.extension();
  std::ranges::transform(extension, extension.begin(), [](unsigned char c) { return std::tolower(c); });
  return extension;
}

bool has_image_extension(const std::filesystem::path& path) {
  // Some of these formats cannot be read. They are listed so that the user is told which format to convert them to.
  static const std::set<std::string> extensions{".png", ".apng", ".jpg",  ".jpeg", ".jfif", ".webp", ".bmp",
                                                ".tif", ".tiff", ".heic", ".heif", ".avif", ".jxl"};
  return extensions.contains(lowercase_extension(path));
}

Picture fitted_picture(const Picture& whole, const ClipFit& fit) {
  const Picture part =
      centre_crop(over_white(whole), std::clamp<int64_t>(whole.width * fit.height / fit.width, 1, whole.height),
                  std::clamp<int64_t>(whole.height * fit.width / fit.height, 1, whole.width));
  return resize(part, fit.height, fit.width, Resampling::lanczos);
}

/// Calls `show` with each upright frame of a WebP and its duration in milliseconds, until `show` returns false.
void play_webp(std::string_view bytes, const std::function<bool(Picture, int)>& show) {
  try {
    decode_webp_frames(bytes, max_pixels_in_a_file, [&](StoredPicture frame, int duration) {
      return show(turn_upright(std::move(frame.picture), orientation(frame.exif, frame.xmp)), duration);
    });
  } catch (const Error& error) {
    throw InputError("it cannot be decoded as WebP: {}. Copy or save it again", error.what());
  }
}

/// Decodes an animated WebP, which ffmpeg cannot read before version 9. Frames are chosen as ffmpeg's fps filter does.
DecodedClip read_animated_webp(std::string_view bytes, const ClipFit& fit) {
  DecodedClip decoded;
  std::vector<Picture>& frames = decoded.clip.frames;
  int64_t played = 0;
  int64_t milliseconds = 0;
  play_webp(bytes, [&](const Picture& upright, int duration) {
    milliseconds += duration > 10 ? duration : 100;  // Browsers show a frame of 10 ms or less for 100 ms.
    decoded.source = {.height = upright.height,
                      .width = upright.width,
                      .fps = 1000 * static_cast<double>(++played) / static_cast<double>(milliseconds),
                      .is_transparent = decoded.source.is_transparent || !upright.alpha.empty()};
    const int64_t due = std::min((((milliseconds * fit.fps) + 500) / 1000) - fit.first_frame, fit.frames + 1);
    if (due > std::ssize(frames)) frames.resize(static_cast<size_t>(due), fitted_picture(upright, fit));
    return due <= fit.frames;
  });
  return decoded;
}

/// Looks at the file's contents, since files from the web often have another format's extension.
bool is_picture_file(const std::filesystem::path& path) {
  std::string start(16, 0);
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return is_decodable_picture(start) || (has_image_extension(path) && !start.starts_with("GIF8"));
}

void require_regular_file(const std::filesystem::path& path) {
  std::error_code unreadable;
  require_input(std::filesystem::is_regular_file(path, unreadable), "there is no such file");
}

DecodedClip decode_clip(const std::filesystem::path& path, const ClipFit& fit) {
  if (!is_picture_file(path)) return read_video(path, fit);

  const std::string bytes = read_picture_bytes(path, "it");
  const LoadedPicture loaded = load_picture(bytes, "it", max_pixels_in_a_file);
  if (loaded.frames > 1) return loaded.format == "WebP" ? read_animated_webp(bytes, fit) : read_video(path, fit);
  return {.source = {.height = loaded.picture.height,
                     .width = loaded.picture.width,
                     .is_transparent = !loaded.picture.alpha.empty()},
          .clip = {.frames = {fitted_picture(loaded.picture, fit)}, .is_still = true}};
}

/// Decodes a still or animated picture, whose bytes have been read.
std::vector<Picture> frames_of_picture(const VideoFile& file) {
  LoadedPicture first = load_picture(file.bytes, "it", file.limits ? file.limits->in_a_frame : max_pixels_in_a_file);
  file.require_within_limits(first.frames, first.picture.height, first.picture.width);
  if (first.frames <= 1) return {std::move(first.picture)};
  if (first.format != "WebP") return read_video_frames(file);
  std::vector<Picture> frames;
  play_webp(file.bytes, [&](Picture frame, int /*duration*/) {
    frames.push_back(std::move(frame));
    return true;
  });
  return frames;
}

void record_framing(const ClipSource& source, const ClipFit& fit, std::vector<ClipChange>& changes) {
  const double shape = static_cast<double>(fit.width) / static_cast<double>(fit.height) / source.pixel_aspect;
  const int64_t width = std::clamp<int64_t>(std::llround(static_cast<double>(source.height) * shape), 1, source.width);
  const int64_t height = std::clamp<int64_t>(std::llround(static_cast<double>(source.width) / shape), 1, source.height);
  if (width < source.width || height < source.height) {
    changes.push_back({"cropped", fmt::format("from {}x{} to {}x{}", source.width, source.height, width, height)});
  }
  if (width != fit.width || height != fit.height) {
    changes.push_back({width < fit.width || height < fit.height ? "enlarged" : "reduced",
                       fmt::format("from {}x{} to {}x{}", width, height, fit.width, fit.height)});
  }
  if (source.is_transparent) changes.push_back({"flattened", "over white"});
}

}  // namespace

bool is_clip_or_still(const std::filesystem::path& path) {
  static const std::set<std::string> videos{".mp4", ".m4v", ".mov", ".mkv",  ".webm", ".avi", ".gif", ".mpg", ".mpeg",
                                            ".ts",  ".mts", ".flv", ".m2ts", ".ogv",  ".wmv", ".3gp", ".mxf", ".y4m"};
  return has_image_extension(path) || videos.contains(lowercase_extension(path));
}

void require_clip_within_limits(int64_t frames, int64_t height, int64_t width) {
  VideoFile().require_within_limits(frames, height, width);
}

std::vector<Picture> read_frames(const std::filesystem::path& path) {
  require_regular_file(path);
  if (!is_picture_file(path)) return read_video_frames({path});
  return frames_of_picture({path, read_picture_bytes(path, "it")});
}

std::vector<Picture> decode_frames(std::string_view bytes, PixelLimits limits) {
  const VideoFile file{.bytes = bytes, .limits = limits};
  return is_decodable_picture(bytes) ? frames_of_picture(file) : read_video_frames(file);
}

ClipExtent measure_clip(const std::filesystem::path& path, int64_t fps) {
  constexpr int64_t most_frames = 100'000;
  require_regular_file(path);
  const auto [source, clip, first_error] = decode_clip(path, {2, 2, most_frames, fps});
  require_input(!clip.frames.empty() || first_error.empty(), "ffmpeg cannot read it: {}", first_error);
  require_input(!clip.frames.empty(), "it is too short, with no frame at {} fps", fps);
  require_input(std::ssize(clip.frames) <= most_frames, "it has more than {} frames at {} fps. Cut it shorter",
                most_frames, fps);
  const int64_t width = std::llround(static_cast<double>(source.width) * source.pixel_aspect);
  return {source.height, std::max<int64_t>(width, 1), std::ssize(clip.frames)};
}

FittedClip read_clip(const std::filesystem::path& path, const ClipFit& fit) {
  require_regular_file(path);
  DecodedClip decoded = decode_clip(path, fit);
  FittedClip clip = std::move(decoded.clip);
  const int64_t found = std::ssize(clip.frames);
  if (!decoded.first_error.empty()) {
    require_input(found >= fit.frames, "ffmpeg cannot read it: {}", decoded.first_error);
    clip.changes.push_back({"read despite errors", decoded.first_error});
  }
  require_input(found >= (clip.is_still ? 1 : fit.frames),
                "it is too short, with {} frames at {} fps where --num_frames is {}", found, fit.fps, fit.frames);
  record_framing(decoded.source, fit, clip.changes);
  if (clip.is_still) return clip;

  if (const double fps = decoded.source.fps; std::abs(fps - static_cast<double>(fit.fps)) > 0.005) {
    clip.changes.push_back(
        {"resampled", fmt::format("{}to {} fps", fps > 0 ? fmt::format("from {:.4g} ", fps) : "", fit.fps)});
  }
  if (found > fit.frames) {
    clip.frames.pop_back();
    clip.changes.push_back({"cut", fmt::format("to its first {} frames", fit.frames)});
  }
  return clip;
}

}  // namespace upslope
