#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace upslope {

/// Returns the name that `word` is most likely a misspelling or a shortening of, or an empty string if none is near.
std::string nearest_name(std::string_view word, const std::vector<std::string>& names);

/// Returns the sentence "Did you mean NAME? ", with `prefix` before the name, or nothing if `name` is empty.
std::string did_you_mean(std::string_view name, std::string_view prefix = "");

}  // namespace upslope
