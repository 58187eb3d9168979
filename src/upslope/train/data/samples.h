#pragma once

// Decides which rows a folder of clips gives, and reads their frames.

#include <functional>
#include <optional>

#include "upslope/train/data/buckets.h"
#include "upslope/train/data/captions.h"

namespace upslope::train {

/// What one row of a dataset is made from.
struct Sample {
  std::string file;
  std::string caption;
  ClipFit fit;
  std::filesystem::path control{};  // This is the second file of a pair, if there is one.
};

/// The frames of a sample, and the inputs that a job would give to generate them.
struct SampleFrames {
  FittedClip clip;
  Inputs inputs;
};

class SampleReader {
 public:
  /// Without buckets, every clip gets the size of `settings`. `controls` is empty, or the folder of the second files.
  SampleReader(const Model& model, std::filesystem::path clips, std::filesystem::path controls,
               const Settings& settings, std::optional<Buckets> buckets);

  /// Returns a sample for each window of one file and each of its `captions`. Only buckets call `measure`. Here and in
  /// read(), an InputError gives the reason why the file cannot be used.
  std::vector<Sample> samples_of(std::span<const Captioned> captions, const std::function<ClipExtent()>& measure) const;
  SampleFrames read(const Sample& sample) const;

 private:
  std::filesystem::path control_of(const std::string& file) const;
  std::vector<Picture> read_control(const Sample& sample, const FittedClip& clip) const;

  const Model* model_;
  TrainingInfo info_;
  std::filesystem::path clips_;
  std::filesystem::path controls_;
  std::multimap<std::string, std::string> controls_by_stem_;
  ClipFit fit_;
  std::optional<Buckets> buckets_;
};

}  // namespace upslope::train
