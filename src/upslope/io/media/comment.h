#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace upslope {

/// The comment in the bytes of a PNG, GIF or MP4 file, where a ClipWriter puts it; empty where there is none. Nothing
/// for any other kind of file. An Error where the file is cut short.
std::optional<std::string> comment_in(std::string_view bytes);

}  // namespace upslope
