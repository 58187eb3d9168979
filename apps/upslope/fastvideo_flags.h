#pragma once

// The flags of FastVideo's fine-tuning scripts. Each becomes one of `train`'s own, or only tunes FastVideo's speed or
// memory, or is refused.

#include "upslope/options/arguments.h"
#include "upslope/options/listener.h"

namespace upslope::cli {

Flags fastvideo_flags();

/// Returns the arguments under `train`'s own names. With --data_path, what they leave out has FastVideo's defaults.
/// Throws an InputError that names any flag whose value cannot be honoured.
Arguments from_fastvideo(const Arguments& arguments);

/// Notes the flags that have no effect, or another one than in FastVideo.
void note_fastvideo_flags(const Arguments& arguments, Listener& listener);

/// If FastVideo's training has a flag of this name that Upslope lacks, throws an InputError that says so.
void refuse_fastvideo_flag(const std::string& name);

}  // namespace upslope::cli
