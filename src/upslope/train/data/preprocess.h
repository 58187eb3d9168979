#pragma once

#include <functional>

#include "upslope/models/model.h"

namespace upslope::train {

struct Preprocessing {
  std::filesystem::path clips;
  std::filesystem::path output_folder;
  Settings settings;  // the size, frame rate and text length, as Model::fit gives them
  std::function<void(int64_t done, int64_t total)> on_clip;
};

struct Preprocessed {
  std::filesystem::path file;
  int64_t clips = 0;
  std::vector<std::string> skipped{};
};

/// Encodes a folder of captioned clips and stills into one Parquet file of FastVideo's text-to-video schema. The
/// listener is warned of each that is skipped.
Preprocessed preprocess(const Model& model, Placement placement, const Preprocessing& work, Listener& listener);

/// Makes the folder. An InputError that names `--output_dir` unless it can be written to.
void make_output_folder(const std::filesystem::path& folder);

}  // namespace upslope::train
