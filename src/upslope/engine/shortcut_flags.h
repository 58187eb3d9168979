#pragma once

#include "upslope/models/model.h"
#include "upslope/options/arguments.h"
#include "upslope/parallel/mesh.h"

namespace upslope {

/// The flags that trade accuracy for time.
Flags shortcut_flags();

/// Those of them that fix the steps to skip before the job starts.
Flags skipped_step_flags();

/// Returns the arguments with the ratios of any `--magcache` file in that flag's place.
Arguments with_magcache_ratios(const Arguments& arguments, const Model& model);

/// Returns the settings with the shortcuts that the flags ask for, whatever the device.
Settings with_given_shortcuts(const Arguments& arguments, const Model& model, Settings settings);

/// Returns the settings with the shortcuts that `--preset` chooses, as the other flags change them.
Settings with_shortcuts(const Arguments& given, const Model& model, Settings settings, Placement placement,
                        const ParallelConfig& parallel, Listener& listener);

}  // namespace upslope
