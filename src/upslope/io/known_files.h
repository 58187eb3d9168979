#pragma once

// A result names its inputs by their digests and holds no path. The user's cache remembers where they were.

#include <filesystem>
#include <string>

namespace upslope {

/// Does nothing where there is no cache, or it cannot be written.
void remember_file(const std::string& digest, const std::filesystem::path& path);

/// Empty where there is none. What lies there may have changed since.
std::filesystem::path remembered_file(const std::string& digest);

}  // namespace upslope
