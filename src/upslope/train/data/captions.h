#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace upslope::train {

struct Captioned {
  std::string file;  // relative to the folder
  std::string caption;

  bool operator==(const Captioned&) const = default;
};

struct CaptionedClips {
  std::vector<Captioned> clips;  // in the order of their names
  std::vector<std::string> uncaptioned;
};

/// The clips and stills in a folder and below it. Their captions come from its metadata.csv or metadata.jsonl, or else
/// from the .txt beside each. One that cannot be read is an InputError.
CaptionedClips find_clips(const std::filesystem::path& folder);

/// The files in a folder and below it, relative to it and sorted. Hidden ones are passed over.
std::vector<std::string> files_under(const std::filesystem::path& folder);

}  // namespace upslope::train
