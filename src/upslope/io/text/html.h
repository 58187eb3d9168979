#pragma once

#include <string>
#include <string_view>

namespace upslope {

/// Replaces character references by HTML5's rules, as Python's html.unescape does.
std::string unescape_html(std::string_view text);

/// The same for references that end in a semicolon only, and for names in capitals too, as ftfy does.
std::string unescape_whole_references(std::string_view text);

/// What Windows-1252 means by a code from 0x80 to 0x9f.
std::string windows_1252(char32_t code);

}  // namespace upslope
