#include "upslope/models/registry.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "upslope/core/error.h"
#include "upslope/core/platform.h"
#include "upslope/models/flux/model.h"
#include "upslope/models/flux2/model.h"
#include "upslope/models/krea2/model.h"
#include "upslope/models/qwen_image/model.h"
#include "upslope/models/qwen_image21/model.h"
#include "upslope/models/sd3/model.h"
#include "upslope/models/wan/model.h"
#include "upslope/models/z_image/model.h"

namespace upslope {
namespace {

std::vector<Family>& registered() {
  static std::vector<Family> all{wan::family(),     flux::family(),       flux2::family(),        sd3::family(),
                                 z_image::family(), qwen_image::family(), qwen_image21::family(), krea2::family()};
  return all;
}

const Family& family_of(const Config& index) { return families()[find_family(known_families(), index)]; }

std::string listed(const std::vector<std::string>& names, std::string_view conjunction) {
  if (names.size() < 2) return fmt::to_string(fmt::join(names, ""));
  return fmt::format("{} {} {}", fmt::join(names.begin(), names.end() - 1, ", "), conjunction, names.back());
}

/// An option's help starts with the models that it is for, which may be only some of the family's.
std::string models_with(const SettingsTable::Row& row, const Family& family) {
  const size_t colon = row.help.find(": ");
  return colon == std::string::npos ? family.name : row.help.substr(0, colon);
}

/// The help of an option that several families have names the models of all, before the first one's text.
std::string help_of_all_families(const SettingsTable::Row& first) {
  const size_t colon = first.help.find(": ");
  if (colon == std::string::npos) return first.help;
  std::vector<std::string> models;
  for (const Family& family : families()) {
    for (const SettingsTable::Row& row : family.options.rows()) {
      if (row.name == first.name) models.push_back(models_with(row, family));
    }
  }
  return listed(models, "and") + first.help.substr(colon);
}

}  // namespace

const std::vector<Family>& families() { return registered(); }

void register_family(Family family) { registered().push_back(std::move(family)); }

std::vector<InputSpec> shared_inputs() {
  return {
      {.name = "image",
       .help = "An image-to-video model's first frame, an editing model's references, or with --strength the "
               "picture to start from: PNG, JPEG or WebP",
       .most = SIZE_MAX},
      {.name = "mask", .help = "White where --image or --video is to be repainted, and black where it is kept"},
      {.name = "last_image", .help = "The last frame, for a model that takes both ends of a clip"},
      {.name = "video",
       .help = "With --strength, the clip to start from, or else a control clip: MP4, GIF, or animated WebP or PNG"},
      {.name = "reference_image", .help = "Pictures of what a video is to show", .most = SIZE_MAX}};
}

std::vector<InputSpec> all_inputs() {
  std::vector<InputSpec> all = shared_inputs();
  for (const Family& family : families()) {
    for (const InputSpec& input : family.inputs) {
      const auto same = std::ranges::find(all, input.name, &InputSpec::name);
      InputSpec& known = same == all.end() ? all.emplace_back(input) : *same;
      known.most = std::max(known.most, input.most);
    }
  }
  return all;
}

SettingsTable all_options() {
  SettingsTable all = shared_options();
  for (const Family& family : families()) {
    std::vector<SettingsTable::Row> rows = family.options.rows();
    for (SettingsTable::Row& row : rows) row.help = help_of_all_families(row);
    all = all + rows;
  }
  return all;
}

std::string families_with_option(const std::string& name) {
  std::vector<std::string> names;
  for (const Family& family : families()) {
    for (const SettingsTable::Row& row : family.options.rows()) {
      if (row.name == name) names.push_back(models_with(row, family));
    }
  }
  return listed(names, "or");
}

std::string family_names() {
  std::vector<std::string> names(families().size());
  std::ranges::transform(families(), names.begin(), &Family::name);
  return listed(names, "or");
}

void require_known_model(const Config& index) { family_of(index); }

KnownFamilies known_families() {
  KnownFamilies known;
  for (const Family& family : families()) known.push_back({family.name, family.pipelines, family.checkpoints});
  return known;
}

std::vector<LoraAlias> all_lora_aliases() {
  std::vector<LoraAlias> all;
  for (const Family& family : families()) std::ranges::copy(family.checkpoints.lora_aliases, std::back_inserter(all));
  return all;
}

std::shared_ptr<const ModelFiles> open_model_files(const ModelRequest& request) {
  return open_model_files(request, known_families());
}

std::shared_ptr<const Model> open_model(const ModelFiles& files, std::shared_ptr<const Model> base) {
  std::unique_ptr<Model> model = family_of(files.index()).open(files);
  model->set_base(std::move(base));
  return model;
}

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
