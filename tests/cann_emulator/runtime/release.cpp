// Compiled once for each release that is emulated.

#include "cann_emulator/runtime/state.h"

namespace cann_emulator {

bool is_release_8() { return CANN_RELEASE == 8; }

}  // namespace cann_emulator
