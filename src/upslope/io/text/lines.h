#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace upslope {

/// Reads a text file or a pipe of at most 16 MiB, with or without a byte-order mark, and with any kind of line ending.
/// Throws an InputError that names `flag` unless it is UTF-8.
std::vector<std::string> read_lines(const std::filesystem::path& path, std::string_view flag);

}  // namespace upslope
