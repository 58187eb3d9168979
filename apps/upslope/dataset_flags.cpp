#include "dataset_flags.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "training_flags.h"
#include "upslope/io/text/prompt.h"
#include "upslope/io/text/unicode.h"
#include "upslope/train/data/folders.h"

namespace upslope::cli {
namespace {

namespace fs = std::filesystem;

/// Returns the files that the encoders may be read from.
std::vector<fs::path> encoder_files(const ModelRequest& request) {
  std::vector<fs::path> places{request.folder};
  for (const auto& [component, path] : request.components) {
    if (component != "transformer") places.push_back(path);
  }
  std::vector<fs::path> files;
  for (const fs::path& place : places) {
    if (std::error_code missing; !fs::is_directory(place, missing)) {
      files.push_back(place);
      continue;
    }
    for (const std::string& file : train::list_folder(place).files) {
      if (!file.starts_with("transformer/")) files.push_back(place / file);
    }
  }
  return files;
}

/// Prints a line for each kind of change, with its count and its first few files.
void describe_changes(const train::FileReports& file_reports, Console& console) {
  constexpr size_t most_named = 3;
  std::map<std::string, std::vector<std::string>> by_kind;
  for (const auto& [file, file_report] : file_reports) {
    for (const auto& [kind, detail] : file_report.changes)
      by_kind[kind].push_back(fmt::format("{} ({})", file, detail));
  }
  for (const auto& [kind, files] : by_kind) {
    const std::span named = std::span(files).first(std::min(files.size(), most_named));
    console.say(fmt::format("{} {}: {}{}", files.size(), kind, fmt::join(named, ", "),
                            files.size() > most_named ? ", ..." : ""));
  }
}

/// A model of pictures has buckets unless a side is given.
std::optional<train::Buckets> read_buckets(const Arguments& arguments, const Model& model, const Settings& settings) {
  const bool has_size = arguments.has("width") || arguments.has("height");
  require_input(!has_size || !arguments.has("resolution"),
                "--resolution gives each clip a size of its own shape, so --width and --height cannot be used with it");
  if (has_size || (model.makes_video() && !arguments.has("resolution"))) {
    require_input(!arguments.has("max_windows"), "--max_windows cannot be used at one size. Give --resolution N");
    return std::nullopt;
  }
  const Geometry geometry = model.geometry();
  const int64_t token = geometry.spatial_scale * geometry.patch;
  const int64_t most = std::min<int64_t>(token * geometry.most_patches, 8192);
  const int64_t usual = std::llround(std::sqrt(static_cast<double>(settings.height * settings.width)));
  return train::Buckets{.resolution = arguments.whole("resolution", std::min(usual, most), token, most),
                        .most_frames = settings.num_frames,
                        .most_windows = arguments.whole("max_windows", 16, 1, 1000),
                        .fps = settings.fps,
                        .geometry = geometry};
}

std::string read_trigger_word(const Arguments& arguments) {
  std::string word = arguments.text("trigger_word", "");
  require_input(valid_utf8_prefix(word) == word.size(), "--trigger_word is not UTF-8");
  require_input(!arguments.has("trigger_word") || !clean_prompt(word).empty(), "--trigger_word is empty. Give a word");
  return word;
}

}  // namespace

Flags dataset_flags() {
  const Flags own{
      {"resolution", "N",
       "Sort the clips into buckets of about NxN pixels, by shape and length. A model of pictures does so by default"},
      {"fps", "N", "The frame rate that clips are resampled to; the model's by default"},
      {"max_windows", "N", "With buckets, a long clip gives up to this many windows of --num_frames; 16 by default"},
      {"repeats", "FOLDER=N", "Use the clips in this folder of --data N times in each epoch", Flag::Takes::several},
      {"trigger_word", "TEXT", "Add this to each caption that lacks it. It also captions the files that have none"},
      {"control_data", "DIR",
       "For a model that edits: the picture before the edit, the mask or the control clip of each file, under its "
       "name"}};
  return in_group("Clips", own + size_options().flags());
}

train::Preprocessing read_preprocessing(const Arguments& arguments, const ModelRequest& request, const Model& model,
                                        Console& console) {
  model.training_info();
  Settings settings = model.defaults();
  settings.prompt = {""};
  (size_options() + shared_options().named({"fps"})).read(arguments, settings);
  std::optional<train::Buckets> buckets = read_buckets(arguments, model, settings);
  if (buckets) {
    const auto [height, width] = buckets->size_for({1, 1});
    settings.height = height;
    settings.width = width;
  }
  settings = model.fit(settings, console);
  if (buckets) buckets->most_frames = settings.num_frames;
  const auto on_clip = [&console](std::string_view stage, int64_t done, int64_t total) {
    console.tally(stage, static_cast<double>(done) / static_cast<double>(total),
                  fmt::format("{}/{} clips", done, total));
  };
  return {.clips = needed_folder(arguments, "data"),
          .controls = arguments.has("control_data") ? needed_folder(arguments, "control_data") : "",
          .settings = settings,
          .buckets = buckets,
          .trigger_word = read_trigger_word(arguments),
          .repeats = arguments.list("repeats"),
          .model_files = encoder_files(request),
          .on_clip = on_clip};
}

std::string sizes_text(const train::Preprocessing& work) {
  const Settings& s = work.settings;
  if (!work.buckets) return fmt::format("{}x{}, {} frames at {} fps", s.width, s.height, s.num_frames, s.fps);
  const std::string length = s.num_frames > 1 ? fmt::format(", up to {} frames at {} fps", s.num_frames, s.fps) : "";
  return fmt::format("buckets of about {0}x{0}{1}", work.buckets->resolution, length);
}

void describe_dataset(const train::Preprocessed& made, Console& console) {
  describe_changes(made.file_reports, console);
  for (const auto& [folder, count] : made.repeats) {
    if (count > 1) console.say(fmt::format("Each epoch uses {} {} times", folder, count));
  }
  if (made.sizes.size() == 1) return;
  std::vector<std::string> buckets;
  buckets.reserve(made.sizes.size());
  for (const auto& [size, count] : made.sizes)
    buckets.push_back(fmt::format("{} at {}", count, fmt::join(std::span(size).first(size[2] > 1 ? 3 : 2), "x")));
  console.say(fmt::format("{} buckets: {}", buckets.size(), fmt::join(buckets, ", ")));
}

std::vector<std::string> skipped_files(const train::Preprocessed& made) {
  std::vector<std::string> skipped;
  for (const auto& [file, file_report] : made.file_reports) {
    if (!file_report.why_skipped.empty()) skipped.push_back(file);
  }
  return skipped;
}

}  // namespace upslope::cli
