#pragma once

// An output may be in folders that do not exist yet. They are made only once there is something to write.

#include <filesystem>
#include <string_view>

namespace upslope {

/// Whether an output's name is that of a folder to write in: it ends in a slash, or is a folder and has no ending.
bool names_a_folder(const std::filesystem::path& output);

/// Throws an InputError that names `flag` unless `file` could be written, once its folders are made. It makes nothing.
void require_writable(const std::filesystem::path& file, std::string_view flag = "--output");

/// Makes the folders above `file` that are missing, and returns `file`.
std::filesystem::path with_folders_made(std::filesystem::path file, std::string_view flag = "--output");

}  // namespace upslope
