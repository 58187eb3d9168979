#include "upslope/train/data/dataset_writer.h"

#include <fmt/ranges.h>

#include <sstream>

#include "upslope/core/error.h"
#include "upslope/core/interrupt.h"
#include "upslope/io/digest.h"
#include "upslope/io/mapped_file.h"
#include "upslope/io/pending_file.h"
#include "upslope/train/data/folders.h"

namespace upslope::train {
namespace {

namespace fs = std::filesystem;

constexpr const char* sources_key = "upslope_sources";

constexpr const char* row_keys_key = "upslope_rows";

std::string joined_keys(std::span<const std::string> keys) { return fmt::format("{}", fmt::join(keys, " ")); }

std::unique_ptr<TableReader> open_if_readable(const fs::path& dataset) {
  try {
    return parquet_tables().read(dataset, dataset);
  } catch (const InputError&) {
    return nullptr;
  }
}

}  // namespace

DatasetWriter::DatasetWriter(const fs::path& folder, std::vector<Column> schema, std::span<const std::string> keys,
                             Metadata metadata, OtherDataset other)
    : lock_(claim_output_folder(folder)),
      file_(folder / dataset_file_name),
      kept_(folder / kept_rows_folder_name),
      schema_(std::move(schema)),
      metadata_(std::move(metadata)),
      digest_(digest_of_text(fmt::format("{}{}", fmt::join(keys, ""), fmt::join(metadata_, "")))),
      other_(other) {
  const PendingFile trial(file_, "--output_dir");
  remove_unfinished_files(kept_);
  if (other == OtherDataset::replace || !lexists(file_)) return;
  if (std::error_code broken; !fs::is_regular_file(file_, broken)) refuse();
  earlier_ = open_if_readable(file_);
  if (other == OtherDataset::refuse) {
    if (earlier_metadata(sources_key) != digest_) refuse();
    is_made_ = true;
    return;
  }
  std::istringstream earlier(earlier_metadata(row_keys_key));
  int64_t row = 0;
  for (std::string key; earlier >> key;) earlier_rows_[key] = row++;
}

void DatasetWriter::refuse() const {
  throw InputError(
      "{} is there already, and was not made from these clips, captions, model and settings. Give --overwrite to "
      "replace it, or another --output_dir",
      file_.string());
}

bool DatasetWriter::has(const std::string& key) const {
  return is_made_ || earlier_rows_.contains(key) || lexists(file_of(key));
}

std::optional<int64_t> DatasetWriter::frames_of_earlier(const std::string& key) const {
  const auto row = earlier_rows_.find(key);
  if (row == earlier_rows_.end()) return std::nullopt;
  try {
    const Cell cell = earlier_->row(row->second, {"num_frames"})[0];
    if (const auto* frames = std::get_if<int64_t>(&cell)) return *frames;
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the code that reads the whole row reports the damage
  }
  return std::nullopt;
}

void DatasetWriter::add(const std::string& key, std::span<const Cell> row) const {
  make_output_folder(kept_);
  PendingFile file(file_of(key), "--output_dir");
  const auto table = parquet_tables().write(file.temporary(), file_of(key), schema_);
  table->add(row);
  table->finish({});
  file.commit();
}

void DatasetWriter::write_dataset(std::span<const std::string> keys) const {
  std::vector<std::string> columns;
  columns.reserve(schema_.size());
  for (const Column& column : schema_) columns.emplace_back(column.name);
  PendingFile file(file_, "--output_dir");
  const auto table = parquet_tables().write(file.temporary(), file_, schema_);
  for (const std::string& key : keys) {
    throw_if_interrupted();
    const auto row = earlier_rows_.find(key);
    const fs::path source = row != earlier_rows_.end() ? file_ : file_of(key);
    try {
      table->add(source == file_ ? earlier_->row(row->second, columns)
                                 : parquet_tables().read(source, source)->row(0, columns));
    } catch (const InputError&) {
      fs::remove(source);
      throw Error("{} was damaged, and is removed. The same command encodes what it held again", source.string());
    }
  }
  Metadata metadata = metadata_;
  metadata.insert({{sources_key, digest_}, {row_keys_key, joined_keys(keys)}});
  table->finish(metadata);
  file.commit();
}

int64_t DatasetWriter::finish(std::span<const std::string> keys) const {
  const bool is_up_to_date = other_ == OtherDataset::update && earlier_metadata(sources_key) == digest_ &&
                             earlier_metadata(row_keys_key) == joined_keys(keys);
  if (!is_made_ && !is_up_to_date) write_dataset(keys);
  // The row count can differ with the same keys, since another ffmpeg may be able to read other clips.
  if (is_made_ && earlier_->rows() != std::ssize(keys)) refuse();
  std::error_code ignored;
  for (const std::string& key : keys) fs::remove(file_of(key), ignored);
  if (other_ != OtherDataset::refuse) fs::remove_all(kept_, ignored);
  fs::remove(kept_, ignored);  // This removes the folder only if it is empty.
  return std::distance(fs::directory_iterator(kept_, ignored), {});
}

}  // namespace upslope::train
