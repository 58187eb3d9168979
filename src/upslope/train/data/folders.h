#pragma once

// The folders that `--data` and `--output_dir` name.

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "upslope/io/descriptor.h"

namespace upslope::train {

/// Names are relative to the folder that was listed.
struct Listing {
  std::vector<std::string> files;  // sorted
  /// Hidden files and folders, and links that lead back to what is listed, each with the reason.
  std::map<std::string, std::string> passed_over;
};

/// All that is in a folder and below it, through links too.
Listing list_folder(const std::filesystem::path& folder);

/// Whether `path` is `folder` or lies below it. Both are canonical.
bool lies_in(const std::filesystem::path& path, const std::filesystem::path& folder);

/// Makes the folder. An InputError that names `--output_dir` unless it can be written to.
void make_output_folder(const std::filesystem::path& folder);

/// Makes the folder, and locks it for as long as the result lasts. An InputError where another process has done so.
Descriptor claim_output_folder(const std::filesystem::path& folder);

/// A process that is killed as it writes leaves these on some file systems.
void remove_unfinished_files(const std::filesystem::path& folder);

}  // namespace upslope::train
