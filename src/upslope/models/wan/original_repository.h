#pragma once

#include "upslope/io/layouts/checkpoint_tables.h"

namespace upslope::wan {

/// The folder layout in which Wan publishes its models.
OriginalRepository original_repository();

/// Converts the original code's WanModel or VaceWanModel config to diffusers' keys, for the values that shapes cannot
/// determine. Any other config is returned unchanged.
Config convert_original_config(const Config& config);

/// A model_index.json with the components that every Wan model has.
nlohmann::json common_index();

}  // namespace upslope::wan
