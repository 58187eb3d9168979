#include "upslope/io/media/video_reader.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "upslope/core/error.h"
#include "upslope/core/interrupt.h"
#include "upslope/io/mapped_file.h"
#include "upslope/io/media/subprocess.h"

namespace upslope {
namespace {

using FfmpegArguments = std::vector<std::string>;

Subprocess::Outcome run_ffmpeg(const VideoFile& file, const FfmpegArguments& reading, const FfmpegArguments& writing) {
  // Only container formats are allowed, because a playlist with a video's name could lead to other files or to the
  // network.
  // clang-format off
  FfmpegArguments command{ffmpeg_program(), "-hide_banner", "-nostats", "-nostdin", "-protocol_whitelist", "file",
                      "-format_whitelist", "mov,matroska,avi,gif,apng,mpeg,mpegts,flv,ogg,asf,mxf,yuv4mpegpipe"};
  // clang-format on
  if (file.limits) {
    command.insert(command.end(), {"-timelimit", "300", "-max_pixels", std::to_string(file.limits->in_a_frame)});
  }
  const std::string path = file.path.empty() ? "/dev/fd/3" : file.path.string();
  command.insert(command.end(), reading.begin(), reading.end());
  command.insert(command.end(), {"-i", "file:" + path, "-an", "-sn", "-map_metadata", "-1"});
  command.insert(command.end(), writing.begin(), writing.end());
  try {
    Subprocess::Outcome outcome = Subprocess(std::move(command), file.bytes).finish();
    throw_if_interrupted();  // A cluster scheduler's signal reaches ffmpeg too, and must not be reported as a bad file.
    return outcome;
  } catch (const std::system_error& error) {
    throw Error(
        "reading videos needs the ffmpeg program, but {} does not start: {}. Install it, or name one in "
        "UPSLOPE_FFMPEG",
        ffmpeg_program(), error.what());
  }
}

/// Returns the text that follows the first `label`, up to any character of `ends`.
std::string_view text_after(std::string_view log, std::string_view label, std::string_view ends = " \n") {
  const size_t at = log.find(label);
  if (at == std::string_view::npos) return {};
  log.remove_prefix(std::min(log.find_first_not_of(' ', at + label.size()), log.size()));
  return log.substr(0, log.find_first_of(ends));
}

/// Parses two numbers with a separator, such as 16/9 or 832x480.
std::array<int64_t, 2> number_pair(std::string_view text) {
  std::array<int64_t, 2> numbers{};
  const char* between = std::from_chars(text.begin(), text.end(), numbers[0]).ptr;
  if (between != text.end()) std::from_chars(between + 1, text.end(), numbers[1]);
  return numbers;
}

double ratio_in(std::string_view text, double otherwise) {
  const auto [above, below] = number_pair(text);
  return above > 0 && below > 0 ? static_cast<double>(above) / static_cast<double>(below) : otherwise;
}

std::string_view first_error(std::string_view log) {
  const std::string_view error = text_after(log, "[error]", "\n");
  return error.empty() ? text_after(log, "[fatal]", "\n") : error;
}

bool starts_with_any(std::string_view text, std::initializer_list<std::string_view> starts) {
  return std::ranges::any_of(starts, [&](std::string_view start) { return text.starts_with(start); });
}

/// Probes a video's first frames with ffmpeg's showinfo filter, since the ffmpeg from pip comes without ffprobe.
class VideoProbe {
 public:
  explicit VideoProbe(const VideoFile& file) {
    const auto outcome =
        run_ffmpeg(file, {"-v", "level+info"}, {"-vf", "showinfo", "-frames:v", "2", "-f", "null", "-"});
    const size_t start = std::min(outcome.errors.find("config in time_base"), outcome.errors.size());
    container_ = outcome.errors.substr(0, start);
    frames_ = outcome.errors.substr(start);
    require_input(source().height > 0 && source().width > 0, "ffmpeg cannot read it: {:.200}",
                  first_error(outcome.errors).empty() ? "it has no frames" : first_error(outcome.errors));
    // Profile 5 has its own colour space, with no HLG or PQ base layer.
    require_input(text_after(container_, "DOVI configuration record:", "\n").find("profile: 5") == std::string::npos,
                  "it is Dolby Vision of profile 5, which ffmpeg cannot convert. Export it as SDR");
  }

  ClipSource source() const {
    const auto [width, height] = number_pair(field(" s:"));
    return {height, width, ratio_in(field(" sar:"), 1), ratio_in(field("frame_rate:"), 0)};
  }

  bool is_gif() const { return starts_with_any(text_after(container_, "Input #0,"), {"gif"}); }
  bool is_still() const { return is_gif() && field(" n:   1 ").empty(); }
  bool starts_late() const { return field(" pts:") != "0"; }
  bool is_interlaced() const { return starts_with_any(field(" i:"), {"T", "B"}); }
  bool is_hdr() const { return starts_with_any(field("color_trc:"), {"smpte2084", "arib-std-b67"}); }
  bool has_wide_gamut() const { return starts_with_any(field("color_primaries:"), {"bt2020", "smpte431", "smpte432"}); }

  /// Players assume BT.709 for an HD video with no colour tags, whereas ffmpeg assumes BT.601.
  bool is_untagged_hd() const {
    const ClipSource size = source();
    return starts_with_any(field(" fmt:"), {"yuv", "nv", "uyvy", "yuyv"}) && field("color_space:") == "unknown" &&
           (std::max(size.height, size.width) >= 1280 || std::min(size.height, size.width) > 576);
  }

  /// Returns the decoder that is needed for the alpha channel, if any. WebM stores alpha beside the image, where only
  /// libvpx reads it.
  std::string alpha_decoder() const {
    const std::string_view codec = text_after(container_, "Video:", " ,");
    const bool has_alpha =
        text_after(container_, "alpha_mode      :") == "1" || text_after(container_, "ALPHA_MODE      :") == "1";
    if (!has_alpha || (codec != "vp8" && codec != "vp9")) return "";
    return codec == "vp8" ? "libvpx" : "libvpx-vp9";
  }

  bool has_alpha() const {
    return !alpha_decoder().empty() ||
           starts_with_any(field(" fmt:"), {"yuva", "rgba", "bgra", "argb", "abgr", "gbrap", "ya", "pal8", "ayuv"});
  }

 private:
  std::string_view field(std::string_view label) const { return text_after(frames_, label); }

  std::string container_;
  std::string frames_;
};

std::string timing_filters(const VideoProbe& probe, const ClipFit& fit, std::vector<ClipChange>& changes) {
  if (probe.is_still()) return "";
  std::string filters = probe.starts_late() ? "setpts=PTS-STARTPTS," : "";
  if (probe.is_interlaced()) {
    filters += "yadif=deint=interlaced,";
    changes.push_back({"deinterlaced", "by ffmpeg's yadif"});
  }
  filters += fmt::format("fps={}:start_time=0,", fit.fps);
  return fit.first_frame > 0 ? filters + fmt::format("trim=start_frame={},", fit.first_frame) : filters;
}

std::string colour_filters(const VideoProbe& probe, std::vector<ClipChange>& changes) {
  if (probe.is_hdr()) {
    changes.push_back({"converted", "from HDR to BT.709, which clips what is brighter than white"});
    return "scale=out_primaries=bt709:out_transfer=bt709,";
  }
  if (probe.has_wide_gamut()) {
    changes.push_back({"converted", "from a wide gamut to BT.709"});
    return "scale=out_primaries=bt709,";
  }
  return probe.is_untagged_hd() ? "scale=in_color_matrix=bt709," : "";
}

// These filters composite over white before resizing, or the colours of transparent pixels would bleed into edges. The
// alpha channel is kept, to detect whether there was any transparency.
constexpr std::string_view over_white_filters =
    "format=rgba,split=3[a][b][c];[a]format=rgb24,lutrgb=r=255:g=255:b=255[white];[c]alphaextract[alpha];"
    "[white][b]overlay=format=rgb,format=rgb24[flat];[flat][alpha]alphamerge,format=rgba,";

void add_frames(DecodedClip& decoded, std::string_view pixels, size_t channels, const ClipFit& fit) {
  constexpr uint8_t opaque = 250;  // Resizing may round an alpha of 255 down.
  const size_t frame_bytes = static_cast<size_t>(fit.height * fit.width) * channels;
  for (; pixels.size() >= frame_bytes; pixels.remove_prefix(frame_bytes)) {
    Picture frame{fit.height, fit.width, std::vector<uint8_t>(fit.height * fit.width * 3)};
    for (size_t from = 0, to = 0; from < frame_bytes; from += channels, to += 3) {
      std::copy_n(&pixels[from], 3, &frame.pixels[to]);
      decoded.source.is_transparent |= channels == 4 && static_cast<uint8_t>(pixels[from + 3]) < opaque;
    }
    decoded.clip.frames.push_back(std::move(frame));
  }
}

/// ffmpeg reads a GIF up to where it is cut, and reports nothing. A whole one ends in a semicolon, and any padding.
bool is_whole_gif(std::string_view bytes) {
  constexpr std::string_view padding("\0\r\n ", 4);
  return bytes.substr(0, bytes.find_last_not_of(padding) + 1).ends_with(';');
}

/// Returns the frames as raw RGB, or as RGBA if the video may have alpha.
Subprocess::Outcome decode_video(const VideoFile& file, const VideoProbe& probe, FfmpegArguments writing) {
  FfmpegArguments reading{"-v", "level+error"};
  if (const std::string decoder = probe.alpha_decoder(); !decoder.empty())
    reading.insert(reading.end(), {"-c:v", decoder});
  // A GIF's transparent pixels would be white, which a mask repaints.
  if (probe.is_gif()) reading.insert(reading.end(), {"-trans_color", "0"});
  writing.insert(writing.end(), {"-f", "rawvideo", "-pix_fmt", probe.has_alpha() ? "rgba" : "rgb24", "pipe:1"});
  Subprocess::Outcome outcome = run_ffmpeg(file, reading, writing);
  require_input(outcome.status == 0 || !(probe.is_hdr() || probe.has_wide_gamut()),
                "it is HDR or of a wide gamut, which this ffmpeg cannot convert ({:.200}). Name ffmpeg 8 or later in "
                "UPSLOPE_FFMPEG, or export it as SDR",
                first_error(outcome.errors));
  return outcome;
}

}  // namespace

int64_t VideoFile::most_frames(int64_t height, int64_t width) const {
  return std::min(most_frames_in_a_clip(height, width), limits ? limits->in_all / (height * width) : INT64_MAX);
}

void VideoFile::require_within_limits(int64_t frames, int64_t height, int64_t width) const {
  require_input(frames <= most_frames(height, width),
                "it has more than {} frames, which is the limit at {}x{}. Cut it shorter, or scale it down",
                most_frames(height, width), width, height);
}

std::vector<Picture> read_video_frames(const VideoFile& file) {
  const VideoProbe probe(file);
  const ClipSource source = probe.source();
  file.require_within_limits(1, source.height, source.width);
  require_input(!probe.is_gif() || is_whole_gif(file.path.empty() ? file.bytes : MappedFile(file.path).text()),
                "it is cut short. Copy or save it again");
  // A video with no colour tags is left to ffmpeg's BT.601, as diffusers' load_video leaves it.
  std::vector<ClipChange> changes;
  const std::string filters = probe.is_hdr() || probe.has_wide_gamut() ? colour_filters(probe, changes) : "";
  const auto [status, pixels, errors] =
      decode_video(file, probe,
                   {"-vf", filters + "null", "-fps_mode", "passthrough", "-frames:v",
                    std::to_string(file.most_frames(source.height, source.width) + 1)});
  const int64_t frame_bytes = source.height * source.width * (probe.has_alpha() ? 4 : 3);
  const int64_t count = std::ssize(pixels) / frame_bytes;
  require_input(status == 0 && errors.empty() && count > 0, "ffmpeg cannot read it: {:.200}", first_error(errors));
  file.require_within_limits(count, source.height, source.width);
  std::vector<Picture> frames;
  for (int64_t i = 0; i < count; ++i) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(&pixels[i * frame_bytes]);
    frames.push_back(probe.has_alpha() ? from_rgba(source.height, source.width, bytes)
                                       : Picture{source.height, source.width, {bytes, bytes + frame_bytes}});
  }
  return frames;
}

DecodedClip read_video(const std::filesystem::path& path, const ClipFit& fit) {
  const VideoFile file{path};
  const VideoProbe probe(file);
  DecodedClip decoded{.source = probe.source(), .clip = {.is_still = probe.is_still()}};
  std::vector<ClipChange>& changes = decoded.clip.changes;
  std::string filters = timing_filters(probe, fit, changes);
  filters += colour_filters(probe, changes);
  filters += probe.has_alpha() ? over_white_filters : "format=rgb24,";
  filters += fmt::format(
      "crop='max(1,min(iw,ih*{0}/{1}/sar))':'max(1,min(ih,iw*sar*{1}/{0}))',scale={0}:{1}:flags=lanczos+accurate_rnd",
      fit.width, fit.height);

  FfmpegArguments writing{"-vf", filters, "-frames:v", std::to_string(probe.is_still() ? 1 : fit.frames + 1)};
  // ffmpeg would otherwise fill the time before the first frame with copies of it.
  if (fit.first_frame > 0) writing.insert(writing.end(), {"-fps_mode", "passthrough"});
  const auto [status, pixels, errors] = decode_video(file, probe, writing);
  add_frames(decoded, pixels, probe.has_alpha() ? 4 : 3, fit);
  require_input(status == 0, "ffmpeg cannot read it: {:.200}", first_error(errors));
  decoded.first_error = fmt::format("{:.200}", first_error(errors));
  return decoded;
}

}  // namespace upslope
