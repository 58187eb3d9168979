// Writes MP4 and GIF files by running the ffmpeg program.

#include "upslope/core/environment.h"
#include "upslope/core/error.h"
#include "upslope/core/platform.h"
#include "upslope/io/media/clip_reader.h"
#include "upslope/io/media/clip_writer.h"
#include "upslope/io/media/subprocess.h"

namespace upslope {
namespace {

namespace fs = std::filesystem;
using Arguments = std::vector<std::string>;

/// Returns the tags as an ffmetadata file, in which they can be of any length and are never read as options.
std::string metadata_file(const ClipFormat& format) {
  std::string file = ";FFMETADATA1";  // No newline follows the title, because ffmpeg misreads one after a backslash.
  if (format.comment.empty()) return file + "\n";
  for (const auto& [key, value] : {std::pair{"\ncomment=", format.comment}, {"\ntitle=", format.title}}) {
    file += key;
    for (const char c : value) {
      if (std::string_view("=;#\\\n\r").find(c) != std::string_view::npos) file += '\\';
      file += c;
    }
  }
  return file;
}

class FfmpegWriter : public ClipWriter {
 public:
  FfmpegWriter(PendingFile& file, const ClipFormat& format, const Arguments& encoding)
      : file_(&file), has_alpha_(format.channels == 4), ffmpeg_(command(format, encoding), metadata_file(format)) {}

  void add(std::span<const float> frame) override {
    if (!ffmpeg_.send(has_alpha_ ? to_bytes(over_white(frame)) : to_bytes(frame))) fail(ffmpeg_.finish());
  }

  void finish() override {
    const Subprocess::Outcome outcome = ffmpeg_.finish();
    if (outcome.status != 0 || fs::is_empty(file_->temporary())) fail(outcome);
    amend(*file_);
  }

 private:
  virtual void amend(PendingFile& /*file*/) {}

  Arguments command(const ClipFormat& format, const Arguments& encoding) const {
    // clang-format off
    Arguments command{ffmpeg_program(), "-v", "error", "-xerror", "-y",
                      "-f", "rawvideo", "-pix_fmt", "rgb24", "-s", fmt::format("{}x{}", format.width, format.height),
                      "-framerate", std::to_string(format.fps), "-i", "pipe:0",
                      "-f", "ffmetadata", "-i", "/dev/fd/3", "-map_metadata", "1"};
    // clang-format on
    command.insert(command.end(), encoding.begin(), encoding.end());
    command.push_back("file:" + file_->temporary().string());
    return command;
  }

  [[noreturn]] void fail(const Subprocess::Outcome& outcome) const {
    throw Error("writing {} failed: ffmpeg ended with status {}: {:.1000}", file_->path().string(), outcome.status,
                outcome.errors.substr(0, outcome.errors.find_last_not_of('\n') + 1));
  }

  PendingFile* file_;
  bool has_alpha_;
  Subprocess ffmpeg_;
};

class GifWriter final : public FfmpegWriter {
 public:
  GifWriter(PendingFile& file, const ClipFormat& format)
      : FfmpegWriter(file, format,
                     {"-vf", "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1", "-f", "gif"}),
        comment_(format.comment) {}

 private:
  // ffmpeg writes no tags to a GIF, so a comment extension goes in before the trailer.
  void amend(PendingFile& file) override {
    if (comment_.empty()) return;
    constexpr size_t longest_block = 255;
    std::string extension = "\x21\xfe";
    for (size_t at = 0; at < comment_.size(); at += longest_block) {
      const std::string block = comment_.substr(at, longest_block);
      extension += static_cast<char>(block.size()) + block;
    }
    fs::resize_file(file.temporary(), fs::file_size(file.temporary()) - 1);
    file.write(extension + '\0' + ';');
  }

  std::string comment_;
};

}  // namespace

std::string ffmpeg_program() {
  if (const std::string_view named = environment("UPSLOPE_FFMPEG"); !named.empty()) return std::string(named);
  const fs::path own = install_root() / "libexec/upslope/ffmpeg";
  return fs::exists(own) ? own.string() : "ffmpeg";
}

void require_ffmpeg(const std::string& encoder) {
  constexpr std::string_view remedy =
      "Install ffmpeg, name one in UPSLOPE_FFMPEG, or give --output the ending .webp, .png or .safetensors";
  const std::string program = ffmpeg_program();
  try {
    const std::string encoders = Subprocess({program, "-hide_banner", "-encoders"}).finish().output;
    require_input(encoders.find(" " + encoder + " ") != std::string::npos,
                  "--output needs an ffmpeg with the {} encoder, which {} lacks. {}", encoder, program, remedy);
  } catch (const std::system_error& error) {
    throw InputError("--output needs the ffmpeg program, but {} does not start: {}. {}", program, error.what(), remedy);
  }
}

std::unique_ptr<ClipWriter> write_mp4(PendingFile& file, const ClipFormat& format) {
  // The video is tagged with its colour space, or players would guess the colour matrix from the frame's size.
  const std::string colours =
      "scale=out_color_matrix=bt709:out_range=tv:flags=accurate_rnd,format=yuv420p,"
      "setparams=colorspace=bt709:color_primaries=bt709:color_trc=iec61966-2-1";
  const Arguments encoding{"-vf",     colours, "-c:v",      "libx264",    "-crf", "17",
                           "-preset", "fast",  "-movflags", "+faststart", "-f",   "mp4"};
  return std::make_unique<FfmpegWriter>(file, format, encoding);
}

std::unique_ptr<ClipWriter> write_gif(PendingFile& file, const ClipFormat& format) {
  return std::make_unique<GifWriter>(file, format);
}

}  // namespace upslope
