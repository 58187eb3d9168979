#include "upslope/models/registry.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "upslope/core/error.h"
#include "upslope/core/platform.h"
#include "upslope/models/flux/model.h"
#include "upslope/models/sd3/model.h"
#include "upslope/models/wan/model.h"

namespace upslope {
namespace {

std::vector<Family> families() { return {wan::family(), flux::family(), sd3::family()}; }

Family family_of(const Config& index) {
  const std::string pipeline = index.text("_class_name", "WanPipeline");
  std::vector<std::string> known;
  for (const Family& family : families()) {
    if (std::ranges::count(family.pipelines, pipeline) > 0) return family;
    known.insert(known.end(), family.pipelines.begin(), family.pipelines.end());
  }
  throw InputError("{}: _class_name is {:?}, but Upslope supports only {}. Use one of those models", index.origin(),
                   pipeline.substr(0, 80), fmt::join(known, ", "));
}

}  // namespace

void require_known_model(const Config& index) { family_of(index); }

std::shared_ptr<const Model> open_model(const ModelFiles& files) { return family_of(files.index()).open(files); }

std::vector<std::string> random_model_names() {
  std::vector<std::string> names;
  for (const Family& family : families()) {
    for (const auto& [name, configs] : family.random) names.push_back(name);
  }
  return names;
}

std::shared_ptr<const Model> open_random_model(const std::string& name, const RandomModelOptions& options) {
  for (const Family& family : families()) {
    for (const auto& [known, configs] : family.random) {
      if (known == name) return family.open(*random_model(name, configs, options));
    }
  }
  throw ArgumentError("there is no random model called {}", name);
}

std::filesystem::path demo_folder() { return install_root() / "share/upslope/wan-shapes"; }

}  // namespace upslope
