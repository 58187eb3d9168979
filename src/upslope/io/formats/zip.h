#pragma once

#include <map>
#include <string>
#include <string_view>

namespace upslope {

/// Each file in a zip or zip64 archive, where it lies. Throws an Error where one is compressed or out of bounds.
std::map<std::string, std::string_view> stored_files(std::string_view archive, size_t most_files);

}  // namespace upslope
