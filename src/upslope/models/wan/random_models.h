#pragma once

#include <string>
#include <utility>
#include <vector>

namespace upslope::wan {

/// The configs of Family::random: the published sizes, and small ones.
std::vector<std::pair<std::string, std::string>> random_models();

}  // namespace upslope::wan
