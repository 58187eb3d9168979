#pragma once

// The flags of xDiT's that Upslope has no use for. Those that only tune xDiT's speed or memory are accepted, and those
// that ask for another result are refused.

#include "upslope/options/arguments.h"
#include "upslope/options/listener.h"

namespace upslope::cli {

Flags harmless_xdit_flags();

/// Notes each harmless flag that is given. Throws an InputError for an attention backend that is not exact.
void note_xdit_flags(const Arguments& arguments, Listener& listener);

/// If xDiT has a flag of this name that Upslope refuses, throws an InputError that says what to do instead.
void refuse_xdit_flag(const std::string& name);

}  // namespace upslope::cli
