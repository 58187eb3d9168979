#pragma once

#include <filesystem>

#include "upslope/io/random_model.h"
#include "upslope/models/model.h"

namespace upslope {

/// An InputError unless this model_index.json is of a family that we have.
void require_known_model(const Config& index);

/// Reads the configs, and no weight.
std::shared_ptr<const Model> open_model(const ModelFiles& files);

std::vector<std::string> random_model_names();
/// One of those, with random weights.
std::shared_ptr<const Model> open_random_model(const std::string& name, const RandomModelOptions& options = {});

/// Where the bundled wan-shapes is.
std::filesystem::path demo_folder();

}  // namespace upslope
