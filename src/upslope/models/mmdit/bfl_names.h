#pragma once

#include "upslope/io/layouts/names.h"

namespace upslope::mmdit {

/// Appends the rules for the names that all of Black Forest Labs' transformers share. `embedders` is diffusers' module
/// for the time and the guidance.
void add_bfl_rules(RenameRules& rules, const std::string& embedders);

}  // namespace upslope::mmdit
