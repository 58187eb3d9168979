#pragma once

// The folders that `--data` and `--output_dir` name.

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "upslope/io/descriptor.h"

namespace upslope::train {

// A run's folder has these in it.
inline constexpr const char* events_file_name = "events.out.tfevents.upslope";
inline constexpr const char* samples_folder_name = "samples";

/// Names are relative to the folder that was listed.
struct Listing {
  std::vector<std::string> files;  // The names are sorted.
  /// Hidden files and folders, and links that lead back into the listing, each with the reason that it is skipped.
  std::map<std::string, std::string> passed_over;
};

/// Lists a folder recursively, and follows symbolic links.
Listing list_folder(const std::filesystem::path& folder);

/// Whether `path` is `folder` or lies below it. Both are canonical.
bool lies_in(const std::filesystem::path& path, const std::filesystem::path& folder);

/// Creates the folder. Throws an InputError that names `--output_dir` unless it is writable.
void make_output_folder(const std::filesystem::path& folder);

/// Creates the folder, and locks it until the descriptor is closed. Throws an InputError if another process holds the
/// lock.
Descriptor claim_output_folder(const std::filesystem::path& folder);

/// Removes the temporary files that a killed writer leaves on some file systems.
void remove_unfinished_files(const std::filesystem::path& folder);

}  // namespace upslope::train
