#include "upslope/io/layouts/checkpoint_tables.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "upslope/core/error.h"
#include "upslope/io/json.h"

namespace upslope {

size_t find_family(const KnownFamilies& families, const Config& index) {
  const std::string pipeline = index.text("_class_name", families.at(0).pipelines.at(0));
  std::vector<std::string> known;
  for (size_t i = 0; i < families.size(); ++i) {
    if (std::ranges::count(families[i].pipelines, pipeline) > 0) return i;
    if (const auto& unsupported = families[i].tables.unsupported; unsupported.contains(pipeline))
      throw InputError("{} describes {}", index.origin(), unsupported.at(pipeline));
    known.push_back(fmt::format("{} ({})", families[i].name, families[i].pipelines[0]));
  }
  throw InputError("{}: _class_name is {:?}, but Upslope supports only the pipelines of {}. Use one of those models",
                   index.origin(), pipeline.substr(0, 80), fmt::join(known, ", "));
}

std::vector<const Architecture*> architectures_of(const KnownFamilies& families) {
  std::vector<const Architecture*> all;
  for (const KnownFamily& family : families) {
    for (const ComponentSpec& spec : family.tables.components) {
      if (spec.architecture != nullptr) all.push_back(spec.architecture);
    }
  }
  return all;
}

const Architecture* find_architecture(const KnownFamilies& families, const std::string& class_name) {
  for (const Architecture* architecture : architectures_of(families)) {
    if (std::ranges::count(architecture->class_names, class_name) > 0) return architecture;
  }
  return nullptr;
}

std::optional<ComponentSpec> find_spec(const KnownFamilies& families, const Config& index, const std::string& name) {
  const std::vector<ComponentSpec>& specs = families[find_family(families, index)].tables.components;
  if (const auto spec = std::ranges::find(specs, name, &ComponentSpec::name); spec != specs.end()) return *spec;
  const Json entry = index.json().value(name, Json());
  if (!entry.is_array() || entry.size() != 2 || !entry[1].is_string()) return {};
  return ComponentSpec{name, find_architecture(families, entry[1].get<std::string>())};
}

std::string owners_of_originals(const KnownFamilies& families) {
  std::vector<std::string> owners;
  for (const KnownFamily& family : families) {
    if (family.tables.original) owners.push_back(family.name + "'s");
  }
  return fmt::format("{}", fmt::join(owners, " or "));
}

}  // namespace upslope
