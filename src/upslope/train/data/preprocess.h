#pragma once

#include <functional>

#include "upslope/train/data/dataset_writer.h"
#include "upslope/train/data/repeats.h"
#include "upslope/train/data/samples.h"

namespace upslope::train {

/// A run that is given a raw folder keeps the encoded clips in this folder inside it.
inline constexpr const char* cache_folder_name = ".upslope";

struct Preprocessing {
  std::filesystem::path clips;
  std::filesystem::path controls;  // This is empty, or the folder of the second files of pairs.
  Settings settings;               // The size, frame rate and text length come from here, after Model::fit.
  std::optional<Buckets> buckets;  // These replace that size.
  std::string trigger_word;
  std::vector<std::string> repeats;                // Each is FOLDER=N.
  std::vector<std::filesystem::path> model_files;  // These files' fingerprints identify the encoders.
  std::filesystem::path output_folder{};
  OtherDataset other_dataset = OtherDataset::refuse;
  std::function<void(std::string_view stage, int64_t done, int64_t total)> on_clip{};
};

struct Preprocessed {
  std::filesystem::path file;
  bool is_new;  // This is false if the folder already held the same dataset.
  int64_t clips = 0;
  int64_t encoded = 0;  // This call encoded this many of the clips, and an earlier call the others.
  FileReports file_reports{};
  Repeats repeats{};
  std::map<std::array<int64_t, 3>, int64_t> sizes{};  // The clips of each width, height and number of frames.
};

/// Encodes a folder of captioned clips and stills into one Parquet file. It resumes where an earlier call was stopped,
/// and warns the listener of files that it skips.
Preprocessed preprocess(const Model& model, Placement placement, const Preprocessing& work, Listener& listener);

}  // namespace upslope::train
