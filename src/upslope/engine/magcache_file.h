#pragma once

// The JSON file that `upslope calibrate` writes, and `--magcache` reads.

#include <filesystem>

#include "upslope/models/model.h"

namespace upslope {

/// Returns the contents of a file for a table that was measured on `model` with `settings`.
Json magcache_file(const MagCacheTable& table, const Model& model, const Settings& settings);

/// Returns a file's ratios. Throws an InputError if it holds no table, or one of another model.
MagCacheTable read_magcache_file(const std::filesystem::path& path, const Model& model);

}  // namespace upslope
