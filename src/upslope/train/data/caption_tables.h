#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace upslope::train {

struct Captioned {
  std::string file;
  std::string caption;

  auto operator<=>(const Captioned&) const = default;
};

/// Whether it is called metadata.csv, .tsv, .jsonl or .parquet, in any case.
bool is_caption_table(const std::filesystem::path& path);

/// Its rows, with files' names as it spells them. An InputError names a line that cannot be read.
std::vector<Captioned> read_caption_table(const std::filesystem::path& path);

/// The caption that a whole file holds.
std::string read_caption_file(const std::filesystem::path& path);

}  // namespace upslope::train
