#include "upslope/io/model_files.h"

#include <algorithm>

#include "upslope/core/error.h"
#include "upslope/io/checkpoint.h"
#include "upslope/io/json.h"
#include "upslope/io/layouts/part_files.h"
#include "upslope/io/layouts/wan_folder.h"
#include "upslope/io/lora/apply.h"
#include "upslope/io/mapped_file.h"

namespace upslope {
namespace {

namespace fs = std::filesystem;

class ModelFolder final : public ModelFiles {
 public:
  ModelFolder(const ModelRequest& request, bool is_wans_own)
      : request_(request),
        folder_(request.folder),
        is_wans_own_(is_wans_own),
        index_(is_wans_own ? wan_folder::bare_index(folder_) : Config(folder_ / "model_index.json")),
        paths_(request.parts) {
    if (is_wans_own) paths_.merge(wan_folder::parts(folder_));
    for (const auto& [part, path] : paths_) {
      if (!path.empty()) opened_.emplace(part, open_other_part(folder_, index_, part, path));
    }
    const bool has_new_transformer = paths_.contains("transformer") || paths_.contains("transformer_2");
    if (index_.text("_class_name", "").starts_with("Wan") && has_new_transformer) {
      index_ = wan_folder::fitted_index(*this, opened_.contains("vae"));
      if (!is_listed("image_encoder")) paths_["image_encoder"].clear();
    }
    if (!request.loras.empty()) add_loras(request.loras);
  }

  std::string name() const override { return fs::canonical(folder_).filename(); }
  Config index() const override { return index_; }

  bool has(const std::string& part) const override {
    const auto named = paths_.find(part);
    return named != paths_.end() ? !named->second.empty() : is_listed(part);
  }

  Config config(const std::string& part) const override {
    if (opened_.contains(part)) return opened_.at(part).config;
    if (part == "scheduler") {
      const fs::path file = folder_ / part / "scheduler_config.json";
      return is_wans_own_ && !is_named(file) ? wan_folder::scheduler(index_) : Config(file);
    }
    if (part == "image_processor") {
      const fs::path file = folder_ / part / "preprocessor_config.json";
      const auto encoder = opened_.find("image_encoder");
      return encoder != opened_.end() && !is_named(file) ? wan_folder::image_processor(encoder->second.config)
                                                         : Config(file);
    }
    return Config(folder_ / part / "config.json");
  }

  std::shared_ptr<WeightSource> weights(const std::string& part) const override {
    Part opened = opened_.contains(part) ? opened_.at(part) : open_own_part(folder_, part);
    return std::make_shared<Checkpoint>(std::move(opened.weights), opened.config.origin());
  }

  Tokenizer tokenizer(const std::string& part) const override {
    return Tokenizer(is_wans_own_ ? wan_folder::tokenizer(folder_) : folder_ / part);
  }

  std::vector<std::string> warnings() const override { return warnings_; }

  std::vector<ModelSource> sources() const override {
    std::vector<ModelSource> all{{"model", folder_}};
    for (const auto& [part, path] : request_.parts) all.push_back({part, path});
    for (const ModelRequest::Lora& lora : request_.loras) {
      const char* expert = lora.transformer == "transformer" ? "lora_high_noise" : "lora_low_noise";
      all.push_back({lora.transformer.empty() ? "lora" : expert, lora.file, lora.strength});
    }
    return all;
  }

  std::vector<fs::path> files() const override {
    std::vector<fs::path> all;
    const auto add = [&](const fs::path& file) {
      std::error_code unreadable;
      if (fs::is_regular_file(file, unreadable) && std::ranges::count(all, file) == 0) all.push_back(file);
    };
    for (const char* name :
         {"model_index.json", "scheduler/scheduler_config.json", "image_processor/preprocessor_config.json"}) {
      add(folder_ / name);
    }
    for (const std::string& part : replaceable_parts) {
      if (!has(part) || request_.parts.contains(part)) continue;
      const fs::path place = paths_.contains(part) ? paths_.at(part) : folder_ / part;
      add(place / "config.json");
      std::ranges::for_each(weight_files(place, part), add);
    }
    for (const char* part : {"tokenizer", "tokenizer_2", "tokenizer_3"}) {
      if (!has(part)) continue;
      for (const char* name : {"tokenizer.json", "spiece.model", "vocab.json", "merges.txt", "tokenizer_config.json",
                               "special_tokens_map.json"}) {
        add((is_wans_own_ ? wan_folder::tokenizer(folder_) : folder_ / part) / name);
      }
    }
    return all;
  }

 private:
  bool is_listed(const std::string& part) const {
    return index_.has(part) && index_.json()[part] != Json::array({nullptr, nullptr});
  }

  void add_loras(const std::vector<ModelRequest::Lora>& loras) {
    for (const std::string& part : replaceable_parts) {
      if (has(part) && !opened_.contains(part)) opened_.emplace(part, open_own_part(folder_, part));
    }
    for (const ModelRequest::Lora& lora : loras) {
      if (const auto warning = apply_lora(lora, opened_)) warnings_.push_back(*warning);
    }
  }

  ModelRequest request_;
  fs::path folder_;
  bool is_wans_own_;
  Config index_;
  std::map<std::string, fs::path> paths_;  // of the parts that are not where diffusers keeps them
  Parts opened_;
  std::vector<std::string> warnings_;
};

}  // namespace

std::shared_ptr<const ModelFiles> open_model_files(const ModelRequest& request) {
  std::error_code unreadable;
  require_input(fs::is_directory(request.folder, unreadable),
                "--model {} is not a folder. Name a model's top folder, and a single file with a flag such as "
                "--transformer",
                request.folder.string());
  const bool has_index = is_named(request.folder / "model_index.json");
  require_input(has_index || wan_folder::is_one(request.folder),
                "--model {} has no model_index.json, and is not one of Wan's own folders. Name the top folder of a "
                "model in either layout",
                request.folder.string());
  return std::make_shared<ModelFolder>(request, !has_index);
}

}  // namespace upslope
