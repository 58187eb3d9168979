#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "upslope/io/descriptor.h"
#include "upslope/train/data/table.h"

namespace upslope::train {

inline constexpr const char* dataset_file_name = "clips.parquet";
inline constexpr const char* kept_rows_folder_name = ".clips.unfinished";

/// What becomes of another dataset that is in the folder.
enum class OtherDataset : uint8_t {
  refuse,
  replace,
  update,  // It is replaced, but the rows that have not changed are taken from it.
};

/// Writes a folder's clips.parquet. Until that file is complete, each row is kept in a file of its own, so a process
/// that is killed loses one row at most. A row's key is a digest of all that it is made from.
class DatasetWriter {
 public:
  using Metadata = std::map<std::string, std::string>;

  /// `keys` lists every row that may be added. Throws an InputError if the folder is in use, or if it holds a dataset
  /// that is to be refused.
  DatasetWriter(const std::filesystem::path& folder, std::vector<Column> schema, std::span<const std::string> keys,
                Metadata metadata, OtherDataset other);

  const std::filesystem::path& file() const { return file_; }
  /// Returns whether the dataset already exists with these keys.
  bool is_made() const { return is_made_; }
  bool has(const std::string& key) const;
  /// Returns the number of frames of a row that an update takes from the earlier dataset, and nothing for any other.
  std::optional<int64_t> frames_of_earlier(const std::string& key) const;
  void add(const std::string& key, std::span<const Cell> row) const;
  /// Writes the dataset with these rows. Returns how many row files are left over from another dataset.
  int64_t finish(std::span<const std::string> keys) const;

 private:
  std::filesystem::path file_of(const std::string& key) const { return kept_ / (key + ".row"); }
  std::string earlier_metadata(const char* key) const { return earlier_ ? earlier_->metadata(key) : ""; }
  [[noreturn]] void refuse() const;
  void write_dataset(std::span<const std::string> keys) const;

  Descriptor lock_;
  std::filesystem::path file_;
  std::filesystem::path kept_;
  std::vector<Column> schema_;
  Metadata metadata_;
  std::string digest_;
  OtherDataset other_;
  std::unique_ptr<TableReader> earlier_;  // This is the folder's dataset, unless it is unreadable or to be replaced.
  std::map<std::string, int64_t> earlier_rows_;  // An update takes the rows of these keys from the earlier dataset.
  bool is_made_ = false;
};

}  // namespace upslope::train
