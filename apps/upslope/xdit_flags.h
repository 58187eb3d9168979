#pragma once

#include <string>

namespace upslope::cli {

/// An InputError, which says what to do instead, if xDiT has a flag of this name that we lack.
void refuse_xdit_flag(const std::string& name);

}  // namespace upslope::cli
