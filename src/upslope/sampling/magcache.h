#pragma once

// MagCache (Ma et al. 2025) skips the blocks while a table says that their residual's magnitude has changed little.

#include "upslope/models/model.h"
#include "upslope/sampling/pipeline_schedule.h"

namespace upslope {

/// Returns the table that the shortcuts give, or else the model's own, with any settings that the shortcuts change.
/// Throws an OptionError if there is neither.
MagCacheTable magcache_table(const Model& model, const Settings& settings);

/// Returns whether the blocks run in each of the job's steps, for one branch of classifier-free guidance. The result is
/// empty if the job does not use MagCache.
std::vector<bool> magcache_schedule(const Model& model, const Settings& settings, Branch branch);

}  // namespace upslope
