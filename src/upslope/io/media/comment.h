#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace upslope {

/// Returns the comment that a ClipWriter put in a file, or an empty string if there is none. Returns
/// nullopt for a format that none writes, and throws an Error if the file is truncated.
std::optional<std::string> comment_in(std::string_view bytes);

}  // namespace upslope
