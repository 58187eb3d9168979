#include "upslope/io/hub/needed_files.h"

#include <algorithm>

#include "upslope/core/error.h"
#include "upslope/io/json.h"
#include "upslope/io/layouts/component_files.h"
#include "upslope/io/mapped_file.h"

namespace upslope {
namespace {

// Collects the files that a job needs. Every `folder` argument is either empty or ends in a slash.
class FileSelection {
 public:
  FileSelection(const ModelContents& model, const HubOptions& options) : model_(model), options_(options) {}

  std::set<std::string> files() && {
    model_.has("model_index.json") ? add_diffusers_model() : add_original_repository();
    return std::move(files_);
  }

 private:
  void add_diffusers_model() {
    const Json index = read("model_index.json");
    for (const auto& [component, entry] : index.items()) {
      if (component.starts_with('_') || !entry.is_array() || entry.size() != 2 || !entry[1].is_string()) continue;
      // A processor holds the model's tokenizer, and is fetched in its name.
      const std::string role = component == "processor" ? "tokenizer" : component;
      if (!options_.only_components.empty() && !options_.only_components.contains(role)) continue;
      const std::string folder = plain_name(component, "model_index.json") + '/';
      const auto is = [kind = entry[1].get<std::string>()](const char* word) { return kind.find(word) < kind.size(); };
      if (component == "processor") {
        add_tokenizer(role, folder);
        add_if_there(folder + "processor_config.json");
        add_if_there(folder + "preprocessor_config.json");
      } else if (is("Tokenizer")) {
        add_tokenizer(component, folder);
      } else if (is("Scheduler")) {
        files_.insert(folder + "scheduler_config.json");
      } else if (is("Processor") || is("FeatureExtractor")) {
        files_.insert(folder + "preprocessor_config.json");
      } else {
        const std::string stem = entry[0] == "transformers" ? "model" : "diffusion_pytorch_model";
        add_network(component, folder, stem);
        inspect(component, folder + stem, entry[1].get<std::string>());
      }
    }
  }

  void add_original_repository() {
    const OriginalRepository::Listing listing{
        model_.has, [&](const std::string& file) { return Config(read(file), model_.folder / file); }};
    for (const KnownFamily& family : options_.families) {
      const std::optional<OriginalRepository>& original = family.tables.original;
      if (!original) continue;
      const std::map<std::string, std::string> places = original->downloads(listing);
      if (places.empty()) continue;
      add_tokenizer("tokenizer", original->tokenizer + '/');
      for (const auto& [component, place] : places) {
        const bool is_folder = place.empty() || place.ends_with('/');
        is_folder ? add_network(component, place, weights_file_stem(component)) : add_weights(component, place);
      }
      return;
    }
    throw InputError("{} has neither a model_index.json nor {} config.json. Name the model's diffusers edition",
                     model_.name, owners_of_originals(options_.families));
  }

  void add_tokenizer(const std::string& component, const std::string& folder) {
    if (options_.components_without_weights.contains(component)) return;
    files_.insert(folder + "tokenizer_config.json");
    add_if_there(folder + "special_tokens_map.json");
    if (model_.has(folder + "tokenizer.json") || lexists(model_.folder / folder / "tokenizer.json")) {
      files_.insert(folder + "tokenizer.json");
    } else if (model_.has(folder + "vocab.json")) {
      files_.insert({folder + "vocab.json", folder + "merges.txt"});
      add_if_there(folder + "added_tokens.json");
    } else {
      files_.insert(folder + "spiece.model");
    }
  }

  void add_if_there(const std::string& file) {
    if (model_.has(file)) files_.insert(file);
  }

  void add_weights(const std::string& component, const std::string& file) {
    if (!options_.components_without_weights.contains(component)) files_.insert(file);
  }

  void add_network(const std::string& component, const std::string& folder, const std::string& stem) {
    files_.insert(folder + "config.json");
    if (options_.components_without_weights.contains(component)) return;
    const std::string file = checkpoint_file(folder + stem);
    files_.insert(file);
    if (!file.ends_with(".json") || !model_.has(file)) return;
    for (const Json& shard : read(file).value("weight_map", Json::object())) {
      files_.insert(folder + plain_name(shard, file));
    }
  }

  void inspect(const std::string& component, const std::string& stem, const std::string& class_name) const {
    const Architecture* architecture = find_architecture(options_.families, class_name);
    if (!model_.inspect || architecture == nullptr || architecture->require_supported == nullptr) return;
    const std::string file = checkpoint_file(stem);
    if (!options_.components_without_weights.contains(component) && model_.has(file))
      model_.inspect(file, *architecture);
  }

  /// Returns the weights file or index that Checkpoint will open. It prefers a variant, such as fp16, that is already
  /// downloaded.
  std::string checkpoint_file(const std::string& stem) const {
    std::vector<std::string> choices;
    for (const std::string_view variant : {"", ".bf16", ".fp16"}) {
      choices.push_back(fmt::format("{}.safetensors.index{}.json", stem, variant));
      choices.push_back(fmt::format("{}{}.safetensors", stem, variant));
    }
    auto found = std::ranges::find_if(choices, [&](const std::string& file) { return lexists(model_.folder / file); });
    if (found == choices.end()) found = std::ranges::find_if(choices, model_.has);
    return found == choices.end() ? stem + ".safetensors" : *found;
  }

  Json read(const std::string& file) {
    files_.insert(file);
    model_.fetch(file);
    return read_json_object(model_.folder / file);
  }

  std::string plain_name(const Json& name, const std::string& file) const {
    require_input(name.is_string() && is_plain_name(name.get<std::string>()),
                  "{} of {} names {}, which is not a plain name in its folder. Use another copy of the model", file,
                  model_.name, excerpt(name));
    return name.get<std::string>();
  }

  const ModelContents& model_;
  const HubOptions& options_;
  std::set<std::string> files_;
};

}  // namespace

std::set<std::string> needed_files(const ModelContents& model, const HubOptions& options) {
  return FileSelection(model, options).files();
}

bool is_plain_name(std::string_view name) {
  constexpr std::string_view allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-";
  return !name.empty() && name.size() <= 128 && name[0] != '.' &&
         name.find_first_not_of(allowed) == std::string_view::npos;
}

}  // namespace upslope
