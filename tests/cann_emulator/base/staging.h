#pragma once

// The kernels that CANN puts around an operator's own, which reads and writes only contiguous tensors.

#include "cann_emulator/base/view.h"

namespace cann_emulator {

/// Those that copy an input into the workspace.
std::vector<Kernel> kernels_to_read(const View& view);

/// Those that copy a result from the workspace to its place.
std::vector<Kernel> kernels_to_write(const View& view);

}  // namespace cann_emulator
