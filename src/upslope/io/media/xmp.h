#pragma once

#include <string>
#include <string_view>

namespace upslope {

/// Returns an XMP packet whose dc:description is this text, which must have no control character.
std::string xmp_with_description(std::string_view text);

/// Returns the dc:description of an XMP packet, or an empty string if it has none.
std::string description_in_xmp(std::string_view xmp);

}  // namespace upslope
