#pragma once

#include <string_view>

namespace upslope::serve {

/// Returns a file of this folder that embed.cmake built into the program, or an empty string if there is none.
std::string_view embedded_file(std::string_view name);

}  // namespace upslope::serve
