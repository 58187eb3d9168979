#pragma once

#include <functional>

#include "upslope/models/model.h"
#include "upslope/train/data/captions.h"

namespace upslope::train {

struct Preprocessing {
  std::filesystem::path clips;
  std::filesystem::path output_folder;
  Settings settings;                               // the size, frame rate and text length, as Model::fit gives them
  std::vector<std::filesystem::path> model_files;  // by which its encoders are known again
  bool overwrites;
  std::function<void(int64_t done, int64_t total)> on_clip;
};

struct Preprocessed {
  std::filesystem::path file;
  bool is_new;  // or else the folder held this very dataset
  int64_t clips = 0;
  int64_t encoded = 0;  // an earlier call encoded the others
  Accounts accounts{};
};

/// Encodes a folder of captioned clips and stills into one Parquet file of FastVideo's text-to-video schema, and goes
/// on where an earlier call was stopped. The listener is warned of files that are skipped.
Preprocessed preprocess(const Model& model, Placement placement, const Preprocessing& work, Listener& listener);

}  // namespace upslope::train
