#pragma once

#include "upslope/models/family.h"

namespace upslope::wan {

/// Wan2.1 and Wan2.2, from text, from a first and perhaps a last frame, or with VACE's control.
Family family();

}  // namespace upslope::wan
