#pragma once

#include "upslope/io/layouts/checkpoint_tables.h"

namespace upslope::wan {

/// The layouts of Wan's transformer: diffusers' and that of the original code.
const Architecture& transformer_architecture();

}  // namespace upslope::wan
