#include "upslope/io/layouts/component.h"

#include "upslope/io/json.h"
#include "upslope/io/layouts/component_files.h"
#include "upslope/io/layouts/leftovers.h"
#include "upslope/io/mapped_file.h"

namespace upslope {
namespace {

namespace fs = std::filesystem;

/// Reads the first config.json that exists, in `beside` or in the model's `folder`. Either may be empty.
Config first_config(const fs::path& folder, const ComponentSpec& spec, const fs::path& beside) {
  std::vector<fs::path> places{beside};
  if (!folder.empty()) {
    places.push_back(folder / spec.name);
    for (const std::string& other : spec.config_folders) places.push_back(folder / other);
  }
  const auto convert = spec.architecture != nullptr ? spec.architecture->convert_config : nullptr;
  for (const fs::path& place : places) {
    if (place.empty() || !lexists(place / "config.json")) continue;
    const Config config(place / "config.json");
    return convert != nullptr ? convert(config) : config;
  }
  return {Json::parse(spec.default_config), folder};
}

}  // namespace

Component open_own_component(const fs::path& folder, const ComponentSpec& spec) {
  StoredTensors tensors = read_component_folder(folder / spec.name, weights_file_stem(spec.name));
  require_supported(spec.architecture, tensors, folder / spec.name);
  Names leftovers = drop_leftovers(tensors);
  ComponentWeights weights = in_diffusers_names(tensors, spec.architecture);
  return {spec.architecture, std::move(weights), Config(folder / spec.name / "config.json"), std::move(leftovers)};
}

Component open_other_component(const fs::path& folder, const ComponentSpec& spec, const fs::path& path,
                               const KnownFamilies& families) {
  const Architecture* architecture = spec.architecture;
  StoredTensors tensors = read_component(path, spec, families);
  require_supported(architecture, tensors, path);
  Names stored = names_in(tensors);
  Names leftovers = drop_leftovers(tensors);
  ComponentWeights weights = in_diffusers_names(tensors, architecture);
  if (spec.adjust_weights != nullptr) spec.adjust_weights(weights, path);
  Config config = infer_config(first_config(folder, spec, own_folder_of(path, spec.name)), architecture, weights, path,
                               std::move(stored));
  if (architecture != nullptr && architecture->require_match != nullptr) {
    architecture->require_match({first_config(folder, spec, {}).json(), folder}, config, spec.name, path);
  }
  return {architecture, std::move(weights), std::move(config), std::move(leftovers)};
}

void require_supported(const Architecture* architecture, const StoredTensors& tensors, const std::string& origin) {
  if (architecture != nullptr && architecture->require_supported != nullptr) {
    architecture->require_supported(names_in(tensors), origin);
  }
}

}  // namespace upslope
