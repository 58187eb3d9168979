#pragma once

#include <filesystem>

#include "upslope/io/random_model.h"
#include "upslope/models/family.h"

namespace upslope {

const std::vector<Family>& families();
/// Adds a family from outside the library, before anything else is called.
void register_family(Family family);

/// Returns the inputs whose meaning all families share, such as `image` and `mask`.
std::vector<InputSpec> shared_inputs();
/// Return the shared inputs and options, and those of all families, with each name once.
std::vector<InputSpec> all_inputs();
SettingsTable all_options();

/// Returns the names of the families that have this option of their own, such as "FLUX.1 or SD3".
std::string families_with_option(const std::string& name);
/// Returns the families' names for a message, such as "Wan, FLUX.1 or SD3".
std::string family_names();

/// Throws an InputError unless this model_index.json belongs to a registered family.
void require_known_model(const Config& index);

/// Returns the families' checkpoint tables, in the form that io/ takes.
KnownFamilies known_families();
/// Returns the names that the LoRAs of any family use for components.
std::vector<LoraAlias> all_lora_aliases();
/// Opens the request's files with the tables of all families.
std::shared_ptr<const ModelFiles> open_model_files(const ModelRequest& request);

/// Opens a model. It reads the configs, and no weight. `base` is the model that `files` only add LoRAs to.
std::shared_ptr<const Model> open_model(const ModelFiles& files, std::shared_ptr<const Model> base = nullptr);

std::vector<std::string> random_model_names();
/// Opens one of random_model_names(), with random weights.
std::shared_ptr<const Model> open_random_model(const std::string& name, const RandomModelOptions& options = {});

/// Returns the folder of the bundled model, wan-shapes.
std::filesystem::path demo_folder();

}  // namespace upslope
