#pragma once

#include "upslope/io/layouts/checkpoint_tables.h"

namespace upslope::wan {

/// The layouts of Wan's transformer: diffusers' and that of the original code.
const Architecture& transformer_architecture();

/// Converts a key from diffusers' names to those of the original code.
std::string original_name(const std::string& name);

}  // namespace upslope::wan
