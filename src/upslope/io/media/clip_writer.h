#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "upslope/io/pending_file.h"

namespace upslope {

inline constexpr int usual_quality = 95;

struct ClipFormat {
  int64_t frames;
  int64_t height;
  int64_t width;
  int64_t fps;
  std::string title;            // the prompt
  std::string comment;          // the job's record; if it is empty, the title is left out too
  int64_t channels = 3;         // 4 with alpha, which is not premultiplied
  int quality = usual_quality;  // from 0 to 100, for JPEG and WebP
};

/// Encodes frames as the VAE produces them. Its file must outlive it, and is complete after finish().
class ClipWriter {
 public:
  virtual ~ClipWriter() = default;
  /// A frame is [height, width, channels], with values from 0 to 1. A format without alpha shows it over white.
  virtual void add(std::span<const float> frame) = 0;
  virtual void finish() = 0;
};

/// Writes H.264 in yuv420p.
std::unique_ptr<ClipWriter> write_mp4(PendingFile& file, const ClipFormat& format);
std::unique_ptr<ClipWriter> write_gif(PendingFile& file, const ClipFormat& format);
/// Writes an animated PNG if there are several frames.
std::unique_ptr<ClipWriter> write_png(PendingFile& file, const ClipFormat& format);
/// Writes one frame, with colour at full resolution.
std::unique_ptr<ClipWriter> write_jpeg(PendingFile& file, const ClipFormat& format);
/// Writes an animation if there are several frames. A quality of 100 is lossless.
std::unique_ptr<ClipWriter> write_webp(PendingFile& file, const ClipFormat& format);

using OpenClipWriter = decltype(&write_png);

/// Returns the writer that the file's ending names, or null for a .safetensors file. Throws an InputError if there is
/// none, or if it cannot run, hold this many frames or honour a `quality`.
OpenClipWriter clip_writer_for(const std::filesystem::path& file, int64_t frames, std::optional<int> quality);

/// Returns a file's ending in lower case, with its dot.
std::string ending_of(const std::filesystem::path& file);

/// Throws an InputError unless there is an ffmpeg program that has this encoder.
void require_ffmpeg(const std::string& encoder);

/// Composites RGBA pixels, with values from 0 to 1, over white. The result is RGB.
inline std::vector<float> over_white(std::span<const float> frame) {
  std::vector<float> colours(frame.size() / 4 * 3);
  for (size_t i = 0; i < colours.size(); ++i) {
    const std::span<const float> pixel = frame.subspan(i / 3 * 4, 4);
    colours[i] = 1 - (pixel[3] * (1 - pixel[i % 3]));
  }
  return colours;
}

/// Converts values from 0 to 1 to eight bits for each channel.
inline std::string to_bytes(std::span<const float> frame) {
  std::string bytes(frame.size(), 0);
  // NOLINTNEXTLINE(bugprone-incorrect-roundings): no value is negative, and lround is several times slower.
  for (size_t i = 0; i < frame.size(); ++i) bytes[i] = static_cast<char>(static_cast<int>((frame[i] * 255) + 0.5F));
  return bytes;
}

}  // namespace upslope
