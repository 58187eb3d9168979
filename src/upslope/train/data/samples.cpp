#include "upslope/train/data/samples.h"

#include "upslope/io/text/unicode.h"
#include "upslope/train/data/folders.h"
#include "upslope/train/data/schema.h"

namespace upslope::train {
namespace {

namespace fs = std::filesystem;

std::string stem_to_match(const std::string& file) { return nfc(fs::path(file).replace_extension().native()); }

}  // namespace

SampleReader::SampleReader(const Model& model, fs::path clips, fs::path controls, const Settings& settings,
                           std::optional<Buckets> buckets)
    : model_(&model),
      info_(model.training_info()),
      clips_(std::move(clips)),
      controls_(std::move(controls)),
      fit_{settings.height, settings.width, settings.num_frames, settings.fps},
      buckets_(buckets) {
  if (controls_.empty()) {
    require_input(
        !needs_pairs(model),
        "{} learns from pairs. Give --control_data DIR, with the {} of each file of --data under the same name",
        model.name(), control_input_of(model));
    return;
  }
  require_input(info_.control.has_value(), "--control_data cannot be used: {} does not learn from pairs. Leave it out",
                model.name());
  std::error_code unreadable;
  require_input(fs::is_directory(controls_, unreadable) && !fs::equivalent(controls_, clips_, unreadable),
                "--control_data {} must be a folder, and another one than --data", controls_.string());
  for (const std::string& file : list_folder(controls_).files) {
    if (valid_utf8_prefix(file) == file.size() && is_clip_or_still(file))
      controls_by_stem_.emplace(stem_to_match(file), file);
  }
}

fs::path SampleReader::control_of(const std::string& file) const {
  if (controls_.empty()) return {};
  if (std::error_code missing; fs::is_regular_file(controls_ / file, missing)) return controls_ / file;
  const auto [first, end] = controls_by_stem_.equal_range(stem_to_match(file));
  require_input(first != end, "--control_data has no file of its name");
  if (const auto second = std::next(first); second != end)
    throw InputError("--control_data has both {} and {} for it", first->second, second->second);
  return controls_ / first->second;
}

std::vector<Sample> SampleReader::samples_of(std::span<const Captioned> captions,
                                             const std::function<ClipExtent()>& measure) const {
  const std::string& file = captions[0].file;
  const fs::path control = control_of(file);
  std::vector<Sample> samples;
  for (const ClipFit& fit : buckets_ ? buckets_->windows_of(measure()) : std::vector{fit_}) {
    for (const Captioned& clip : captions) samples.push_back({file, clip.caption, fit, control});
  }
  return samples;
}

std::vector<Picture> SampleReader::read_control(const Sample& sample, const FittedClip& clip) const {
  try {
    ClipFit fit = sample.fit;
    // A mask or a control clip must cover its target, but a reference may show its subject in another shape.
    if (buckets_ && info_.control && info_.control->input == "image") {
      const ClipExtent extent = measure_clip(sample.control, fit.fps);
      const auto [height, width] = buckets_->size_for({extent.height, extent.width});
      fit.height = height;
      fit.width = width;
    }
    std::vector<Picture> frames = read_clip(sample.control, fit).frames;
    require_input(frames.size() == clip.frames.size(), "only one of the two is a still");
    return frames;
  } catch (const InputError& error) {
    throw InputError("its pair {} cannot be used: {}", sample.control.string(), error.what());
  }
}

SampleFrames SampleReader::read(const Sample& sample) const {
  FittedClip clip = read_clip(clips_ / sample.file, sample.fit);
  require_input(clip.frames.size() > 1 || info_.learns_from_stills,
                "it gives only one frame, and this model learns what follows that");
  Inputs inputs = model_->inputs_of(clip.frames);
  if (info_.control && !sample.control.empty()) inputs[info_.control->input] = read_control(sample, clip);
  return {std::move(clip), std::move(inputs)};
}

}  // namespace upslope::train
