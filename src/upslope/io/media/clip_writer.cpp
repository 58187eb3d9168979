#include "upslope/io/media/clip_writer.h"

#include <algorithm>
#include <cctype>
#include <map>

#include "upslope/core/error.h"

namespace upslope {

std::string ending_of(const std::filesystem::path& file) {
  std::string ending = file.extension();
  std::ranges::transform(ending, ending.begin(), [](unsigned char c) { return std::tolower(c); });
  return ending;
}

OpenClipWriter clip_writer_for(const std::filesystem::path& file, int64_t frames, std::optional<int> quality) {
  static const std::map<std::string, OpenClipWriter> writers{
      {".mp4", write_mp4},   {".gif", write_gif},   {".png", write_png},      {".jpg", write_jpeg},
      {".jpeg", write_jpeg}, {".webp", write_webp}, {".safetensors", nullptr}};
  const auto found = writers.find(ending_of(file));
  require_input(found != writers.end(),
                "--output {} is of no known form. End it in .mp4, .gif, .png, .jpg, .webp or .safetensors, or in / for "
                "a folder",
                file.string());
  const OpenClipWriter writer = found->second;
  require_input(
      !quality || writer == write_jpeg || writer == write_webp,
      "--output_quality is for JPEG and WebP, but the output is {}. Leave it out, or end --output in .jpg or .webp",
      file.string());
  require_input(writer != write_jpeg || frames == 1,
                "--output {} holds one picture, but this job has {} frames. End it in .mp4, .webp, .gif or .png, or "
                "give --num_frames 1",
                file.string(), frames);
  if (writer == write_mp4) require_ffmpeg("libx264");
  if (writer == write_gif) require_ffmpeg("gif");
  return writer;
}

}  // namespace upslope
