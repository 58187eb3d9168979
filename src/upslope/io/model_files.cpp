#include "upslope/io/model_files.h"

#include <algorithm>

#include "upslope/core/error.h"
#include "upslope/io/checkpoint.h"
#include "upslope/io/json.h"
#include "upslope/io/layouts/component_files.h"
#include "upslope/io/layouts/single_file.h"
#include "upslope/io/lora/adapted_files.h"
#include "upslope/io/mapped_file.h"
#include "upslope/io/text/embedded_tokenizer.h"

namespace upslope {
namespace {

namespace fs = std::filesystem;

enum class ModelLayout : uint8_t { diffusers, original, single_file };

/// transformers 5 saves an image processor inside processor_config.json, and transformers 4 in a file of its own.
Config image_processor_in(const fs::path& folder) {
  if (const fs::path file = folder / "processor_config.json"; lexists(file)) {
    const Json inner = read_json_object(file).value("image_processor", Json());
    if (inner.is_object()) return {inner, file};
  }
  const fs::path file = folder / "preprocessor_config.json";
  return lexists(file) ? Config(file) : Config(Json::object(), file);
}

std::string_view tokenizer_kind_for(const Config& encoder) {
  const std::string type = encoder.text("model_type", "");
  if (type.starts_with("qwen")) return "Qwen";
  return type == "clip_text_model" ? "CLIP" : "T5";
}

class StoredModel final : public ModelFiles {
 public:
  /// `index` is the model_index.json of a folder, and is ignored for a single file.
  StoredModel(const ModelRequest& request, KnownFamilies families, ModelLayout layout, Config index)
      : request_(request),
        families_(std::move(families)),
        layout_(layout),
        folder_(request.folder),
        index_(std::move(index)),
        paths_(request.components),
        tokenizers_(request.tokenizers) {
    if (layout == ModelLayout::single_file) take_components_of(SingleFile(request, families_));
    tables_ = families_[find_family(families_, index_)].tables;
    if (const OriginalRepository* repository = original()) paths_.merge(repository->components(folder_));
    for (const auto& [component, path] : paths_) {
      if (path.empty()) continue;
      const std::optional<ComponentSpec> known = find_spec(families_, index_, component);
      if (!known) {
        throw InputError("{} is a {}, for which Upslope knows no {}. Leave out --{}", index_.origin(),
                         quote(index_.text("_class_name", "")), component, component);
      }
      opened_.emplace(component, open_other_component(folder_, *known, path, families_));
    }
    if (paths_.contains("transformer") || paths_.contains("transformer_2")) update_for_transformers();
  }

  std::string name() const override {
    // A single file's path is not resolved, because in a hub's cache it links to a file that is named by its checksum.
    return (layout_ == ModelLayout::single_file ? request_.folder : fs::canonical(folder_)).filename();
  }

  Config index() const override { return index_; }

  bool has(const std::string& component) const override {
    const auto named = paths_.find(component);
    return named != paths_.end() ? !named->second.empty() : is_listed(component);
  }

  Config config(const std::string& component) const override {
    if (opened_.contains(component)) return opened_.at(component).config;
    if (component == "scheduler")
      return scheduler_ ? *scheduler_ : Config(folder_ / component / "scheduler_config.json");
    if (component == "image_processor") {
      const fs::path file = folder_ / component / "preprocessor_config.json";
      const bool is_built_in =
          layout_ == ModelLayout::single_file || (opened_.contains("image_encoder") && !lexists(file));
      if (!is_built_in || tables_.image_processor == nullptr) return Config(file);
      return tables_.image_processor(config("image_encoder"));
    }
    if (component == "processor")
      return folder_.empty() ? Config(Json::object(), name()) : image_processor_in(folder_ / component);
    require_input(!folder_.empty(), "{} needs its {}. Name one with --{}", name(), component, component);
    return Config(folder_ / component / "config.json");
  }

  std::shared_ptr<WeightSource> weights(const std::string& name) const override {
    Component opened = component(name);
    return std::make_shared<Checkpoint>(std::move(opened.weights), opened.config.origin());
  }

  Component component(const std::string& name) const override {
    Component opened = opened_.contains(name) ? opened_.at(name) : open_own_component(folder_, spec(name));
    if (!opened.leftovers.empty()) {
      leftovers_[name] = fmt::format(
          "the {} has {} tensors that are left over from training or merging, such as {}. They are not used", name,
          opened.leftovers.size(), quote(*opened.leftovers.begin()));
    }
    return opened;
  }

  Tokenizer tokenizer(const std::string& component) const override {
    const fs::path place = tokenizer_place(component);
    if (!tokenizers_.contains(component) && place == own_tokenizer(component)) return Tokenizer(place);
    // The pad token depends on the encoder, since a model's CLIP encoders may share one tokenizer file.
    const Config encoder = config(encoder_of(component));
    const std::string_view kind = tokenizer_kind_for(encoder);
    Tokenizer other(place, spec(encoder_of(component)).pad_token);
    const int64_t rows = encoder.size("vocab_size", 1);
    require_input(other.kind() == kind && other.size() * 4 > rows,
                  "{} is a {} tokenizer of {} tokens, but this model's {} is a {} of {}. Name its own with --{}",
                  place.string(), other.kind(), other.size(), encoder_of(component), kind, rows, component);
    return other;
  }

  std::vector<std::string> warnings() const override {
    std::vector<std::string> all = warnings_;
    for (const auto& entry : leftovers_) all.push_back(entry.second);
    return all;
  }

  std::vector<ModelSource> sources() const override {
    std::vector<ModelSource> all{{"model", request_.folder}};
    for (const auto& [component, path] : request_.components) all.push_back({component, path});
    for (const auto& [component, path] : request_.tokenizers) all.push_back({component, path});
    return all;
  }

  std::vector<fs::path> files() const override {
    std::vector<fs::path> all;
    const auto add = [&](const fs::path& file) {
      std::error_code unreadable;
      if (fs::is_regular_file(file, unreadable) && std::ranges::count(all, file) == 0) all.push_back(file);
    };
    if (layout_ == ModelLayout::single_file) {
      std::ranges::for_each(weight_files(request_.folder, "transformer"), add);
    } else {
      add(folder_ / "model_index.json");
      if (!scheduler_) add(folder_ / "scheduler/scheduler_config.json");
      if (has("image_encoder")) add(folder_ / "image_processor/preprocessor_config.json");
      add(folder_ / "processor/processor_config.json");
      add(folder_ / "processor/preprocessor_config.json");
    }
    for (const std::string& component : replaceable_components) {
      if (!has(component) || request_.components.contains(component)) continue;
      const fs::path place = paths_.contains(component) ? paths_.at(component) : folder_ / component;
      if (const fs::path beside = own_folder_of(place, component); !beside.empty()) add(beside / "config.json");
      std::ranges::for_each(weight_files(place, component), add);
    }
    for (const std::string& component : replaceable_tokenizers) {
      if (has(encoder_of(component)) && !tokenizers_.contains(component) &&
          tokenizer_place(component) == own_tokenizer(component)) {
        std::ranges::for_each(tokenizer_files(own_tokenizer(component)), add);
      }
    }
    return all;
  }

 private:
  ComponentSpec spec(const std::string& component) const {
    return find_spec(families_, index_, component).value_or(ComponentSpec{component});
  }

  /// Returns null unless the folder is in its family's original layout.
  const OriginalRepository* original() const {
    return layout_ == ModelLayout::original && tables_.original ? &*tables_.original : nullptr;
  }

  void take_components_of(const SingleFile& file) {
    folder_ = request_.published;
    if (folder_.empty() && !file.missing.empty()) {
      const std::string& component = *file.missing.begin();
      throw InputError("--model {} holds no {}. Name one with --{}", request_.folder.string(), component, component);
    }
    index_ = Config(file.variant.index, request_.folder);
    paths_ = file.components;
    tokenizers_ = file.tokenizers;
  }

  /// Returns the variant of the transformers that the folder came with, if it has their config.
  std::optional<Variant> own_variant() const {
    if (layout_ != ModelLayout::diffusers) return {};
    for (const char* component : {"transformer", "transformer_2"}) {
      const fs::path file = folder_ / component / "config.json";
      if (lexists(file)) return tables_.variant(Config(file), is_listed("transformer_2"));
    }
    return {};
  }

  /// Returns whether the folder came with a transformer_2, whatever the flags have done to it.
  bool had_transformer_2() const {
    if (is_listed("transformer_2")) return true;
    const OriginalRepository* repository = original();
    if (repository == nullptr) return false;
    const std::map<std::string, fs::path> own = repository->components(folder_);
    return own.contains("transformer_2") && lexists(own.at("transformer_2"));
  }

  /// Updates the scheduler and the index after a transformer was replaced. A transformer of another variant than the
  /// folder's brings its own scheduler config.
  void update_for_transformers() {
    bool is_new_variant = false;
    const auto first = opened_.find(opened_.contains("transformer") ? "transformer" : "transformer_2");
    if (first != opened_.end() && tables_.variant != nullptr) {
      const Variant variant = tables_.variant(first->second.config, had_transformer_2() || has("transformer_2"));
      const std::optional<Variant> own = own_variant();
      const fs::path file = folder_ / "scheduler/scheduler_config.json";
      const bool has_scheduler = layout_ != ModelLayout::single_file && lexists(file);
      is_new_variant = own && !variant.guess && own->name != variant.name;
      if (!own && has_scheduler && tables_.scheduler_suits != nullptr) {
        is_new_variant = !tables_.scheduler_suits(Config(file), variant);
      }
      if (is_new_variant || !has_scheduler) scheduler_ = variant.scheduler_config();
      if (variant.guess) settle_guess(first->first);
    }
    if (tables_.update_index == nullptr) return;
    index_ =
        tables_.update_index(*this, opened_.contains("vae") || layout_ == ModelLayout::single_file, is_new_variant);
    if (!is_listed("image_encoder")) paths_["image_encoder"].clear();
  }

  /// Decides among variants whose tensors are alike. A folder decides by itself, and otherwise the file's name does.
  void settle_guess(const std::string& component) {
    using Evidence = Variant::Guess::Evidence;
    const fs::path& file = paths_.at(component);
    const Variant variant = variant_of_transformer(file, tables_, families_, false);
    if (!variant.guess) return;
    if (scheduler_) scheduler_ = variant.scheduler_config();
    if (layout_ != ModelLayout::single_file) {
      std::error_code unreadable;
      if (fs::equivalent(own_folder_of(file, component), folder_ / component, unreadable)) return;
      if (variant.guess->evidence == Evidence::none || variant.guess->suits(*this)) return;
      warnings_.push_back(
          fmt::format("{} seems to be {}, but runs as the model that --model names. If it is {}, give --model {}",
                      file.string(), variant.name, variant.name, variant.repository));
      return;
    }
    Config& config = opened_.at(component).config;
    Json keys = config.json();
    keys.update(variant.transformer);
    config = {keys, config.origin()};
    // The repository's index may state values that the variant leaves to their defaults.
    if (const fs::path published = folder_ / "model_index.json"; !folder_.empty() && lexists(published)) {
      Json index = read_json_object(published);
      index.update(variant.index);
      index_ = {index, index_.origin()};
    }
    if (variant.guess->evidence == Evidence::marker) return;
    warnings_.push_back(
        fmt::format("{} is taken for {}{}, since its tensors do not show the variant. To choose one, give its folder "
                    "or name as --model and this file as --transformer",
                    file.string(), variant.name, variant.guess->evidence == Evidence::name ? " by its name" : ""));
  }

  fs::path own_tokenizer(const std::string& component) const {
    const OriginalRepository* repository = original();
    if (repository != nullptr) return folder_ / repository->tokenizer;
    const fs::path processor = folder_ / "processor";
    const bool is_processors = component == "tokenizer" && !folder_.empty() &&
                               (is_listed("processor") || !lexists(folder_ / component)) &&
                               (lexists(processor / "tokenizer.json") || lexists(processor / "vocab.json"));
    return is_processors ? processor : folder_ / component;
  }

  /// Returns the tokenizer that a flag names, or else the folder's, or else the one that is embedded in the encoder's
  /// file.
  fs::path tokenizer_place(const std::string& component) const {
    if (tokenizers_.contains(component)) return tokenizers_.at(component);
    const auto encoder = paths_.find(encoder_of(component));
    const bool is_embedded =
        !lexists(own_tokenizer(component)) && encoder != paths_.end() && has_embedded_tokenizer(encoder->second);
    return is_embedded ? encoder->second : own_tokenizer(component);
  }

  bool is_listed(const std::string& component) const {
    return index_.has(component) && index_.json()[component] != Json::array({nullptr, nullptr});
  }

  ModelRequest request_;
  KnownFamilies families_;
  CheckpointTables tables_;  // those of this model's family
  ModelLayout layout_;
  fs::path folder_;  // For a single file, this is the published model's folder, or empty.
  Config index_;
  std::optional<Config> scheduler_;             // set if the folder's scheduler is not used
  std::map<std::string, fs::path> paths_;       // the components that are not in their own subfolder
  std::map<std::string, fs::path> tokenizers_;  // the tokenizers that are not in their own subfolder
  Components opened_;
  std::vector<std::string> warnings_;
  /// There is a warning for each component whose weights were requested and had leftover tensors.
  mutable std::map<std::string, std::string> leftovers_;
};

}  // namespace

Component ModelFiles::component(const std::string& /*name*/) const {
  throw InputError("{} is not stored in files, and so takes no LoRA", name());
}

ModelSource ModelRequest::Lora::source() const {
  const char* expert = transformer == "transformer" ? "lora_high_noise" : "lora_low_noise";
  return {transformer.empty() ? "lora" : expert, file, strength, digest};
}

std::shared_ptr<const ModelFiles> open_model_files(const ModelRequest& request, const KnownFamilies& families) {
  const fs::path& folder = request.folder;
  const auto open = [&](ModelLayout layout, const Config& index) -> std::shared_ptr<const ModelFiles> {
    auto stored = std::make_shared<StoredModel>(request, families, layout, index);
    if (request.loras.empty()) return stored;
    return std::make_shared<AdaptedFiles>(AdaptedFiles(stored, families).with(request.loras));
  };
  std::error_code unreadable;
  if (!fs::is_directory(folder, unreadable)) return open(ModelLayout::single_file, {Json::object(), folder});
  if (lexists(folder / "model_index.json")) return open(ModelLayout::diffusers, Config(folder / "model_index.json"));
  for (const KnownFamily& family : families) {
    const std::optional<OriginalRepository>& original = family.tables.original;
    if (original && original->matches(folder)) return open(ModelLayout::original, original->index(folder));
  }
  throw InputError(
      "--model {} has no model_index.json, and is not one of {} own folders. Name the top folder of a model in either "
      "layout, or a transformer's file",
      folder.string(), owners_of_originals(families));
}

}  // namespace upslope
