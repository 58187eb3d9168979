#pragma once

#include <nlohmann/json.hpp>

#include <filesystem>
#include <string>
#include <string_view>

namespace upslope {

using Json = nlohmann::json;

/// A JSON object of at most 100 MB and 32 levels; anything else is an InputError that names `origin`.
Json parse_json_object(std::string_view text, std::string_view origin);

/// Likewise, but Python's bare Infinity, -Infinity and NaN are read, as text.
Json read_json_object(const std::filesystem::path& path);

/// A value as a message quotes it: on one line, and cut short.
std::string excerpt(const Json& value);

}  // namespace upslope
