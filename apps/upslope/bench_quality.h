#pragma once

#include "upslope/options/arguments.h"

namespace upslope::cli {

/// The flags that `bench` takes only with --quality.
Flags quality_flags();

/// Runs the same prompts exactly and with shortcuts, and reports the PSNR and the speed-up.
void bench_quality(const Arguments& arguments);

}  // namespace upslope::cli
