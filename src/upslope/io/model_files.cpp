#include "upslope/io/model_files.h"

#include <algorithm>

#include "upslope/core/error.h"
#include "upslope/io/checkpoint.h"
#include "upslope/io/json.h"
#include "upslope/io/layouts/part_files.h"
#include "upslope/io/layouts/single_file.h"
#include "upslope/io/layouts/wan_folder.h"
#include "upslope/io/lora/apply.h"
#include "upslope/io/mapped_file.h"
#include "upslope/io/text/embedded_tokenizer.h"

namespace upslope {
namespace {

namespace fs = std::filesystem;

enum class ModelLayout : uint8_t { diffusers, wans_own, single_file };

class StoredModel final : public ModelFiles {
 public:
  StoredModel(const ModelRequest& request, ModelLayout layout)
      : request_(request),
        layout_(layout),
        folder_(request.folder),
        index_(wan_folder::bare_index(folder_)),
        paths_(request.parts),
        tokenizers_(request.tokenizers) {
    if (layout == ModelLayout::diffusers) index_ = Config(folder_ / "model_index.json");
    if (layout == ModelLayout::wans_own) paths_.merge(wan_folder::parts(folder_));
    if (layout == ModelLayout::single_file) take_parts_of(SingleFile(request));
    for (const auto& [part, path] : paths_) {
      if (!path.empty()) opened_.emplace(part, open_other_part(folder_, index_, part, path));
    }
    if (paths_.contains("transformer") || paths_.contains("transformer_2")) follow_transformers();
    if (!request.loras.empty()) add_loras(request.loras);
  }

  std::string name() const override {
    // A file in a hub's cache is a link to one that is named by its digest.
    return (layout_ == ModelLayout::single_file ? request_.folder : fs::canonical(folder_)).filename();
  }

  Config index() const override { return index_; }

  bool has(const std::string& part) const override {
    const auto named = paths_.find(part);
    return named != paths_.end() ? !named->second.empty() : is_listed(part);
  }

  Config config(const std::string& part) const override {
    if (opened_.contains(part)) return opened_.at(part).config;
    if (part == "scheduler") return scheduler_ ? *scheduler_ : Config(folder_ / part / "scheduler_config.json");
    if (part == "image_processor") {
      const fs::path file = folder_ / part / "preprocessor_config.json";
      const bool is_carried =
          layout_ == ModelLayout::single_file || (opened_.contains("image_encoder") && !is_named(file));
      return is_carried ? wan_folder::image_processor(config("image_encoder")) : Config(file);
    }
    require_input(!folder_.empty(), "{} needs its {}. Name one with --{}", name(), part, part);
    return Config(folder_ / part / "config.json");
  }

  std::shared_ptr<WeightSource> weights(const std::string& part) const override {
    Part opened = opened_.contains(part) ? opened_.at(part) : open_own_part(folder_, part);
    if (!opened.leftovers.empty()) {
      leftovers_[part] = fmt::format(
          "the {} has {} tensors that are left over from training or merging, such as {}. They are not used", part,
          opened.leftovers.size(), quote(*opened.leftovers.begin()));
    }
    return std::make_shared<Checkpoint>(std::move(opened.weights), opened.config.origin());
  }

  Tokenizer tokenizer(const std::string& part) const override {
    const fs::path place = tokenizer_place(part);
    if (!tokenizers_.contains(part) && place == own_tokenizer(part)) return Tokenizer(place);
    // The padding goes with the encoder: SD3's two CLIPs share all else.
    const Config encoder = config(encoder_of(part));
    const bool is_clip = encoder.text("model_type", "") == "clip_text_model";
    Tokenizer other(place, part == "tokenizer_2" ? "!" : "<|endoftext|>");
    const int64_t rows = encoder.size("vocab_size", 1);
    require_input(other.is_clips() == is_clip && other.size() * 4 > rows,
                  "{} is a {} tokenizer of {} tokens, but this model's {} is a {} of {}. Name its own with --{}",
                  place.string(), other.is_clips() ? "CLIP" : "T5", other.size(), encoder_of(part),
                  is_clip ? "CLIP" : "T5", rows, part);
    return other;
  }

  std::vector<std::string> warnings() const override {
    std::vector<std::string> all = warnings_;
    for (const auto& entry : leftovers_) all.push_back(entry.second);
    return all;
  }

  std::vector<ModelSource> sources() const override {
    std::vector<ModelSource> all{{"model", request_.folder}};
    for (const auto& [part, path] : request_.parts) all.push_back({part, path});
    for (const auto& [part, path] : request_.tokenizers) all.push_back({part, path});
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
    if (layout_ == ModelLayout::single_file) {
      std::ranges::for_each(weight_files(request_.folder, "transformer"), add);
    } else {
      add(folder_ / "model_index.json");
      if (!scheduler_) add(folder_ / "scheduler/scheduler_config.json");
      if (has("image_encoder")) add(folder_ / "image_processor/preprocessor_config.json");
    }
    for (const std::string& part : replaceable_parts) {
      if (!has(part) || request_.parts.contains(part)) continue;
      const fs::path place = paths_.contains(part) ? paths_.at(part) : folder_ / part;
      if (const fs::path beside = own_folder_of(place, part); !beside.empty()) add(beside / "config.json");
      std::ranges::for_each(weight_files(place, part), add);
    }
    for (const std::string& part : replaceable_tokenizers) {
      if (has(encoder_of(part)) && !tokenizers_.contains(part) && tokenizer_place(part) == own_tokenizer(part)) {
        std::ranges::for_each(tokenizer_files(own_tokenizer(part)), add);
      }
    }
    return all;
  }

 private:
  void take_parts_of(const SingleFile& file) {
    folder_ = request_.published;
    if (folder_.empty() && !file.missing.empty()) {
      const std::string& part = *file.missing.begin();
      throw InputError("--model {} holds no {}. Name one with --{}", request_.folder.string(), part, part);
    }
    index_ = file.variant.index(request_.folder);
    paths_ = file.parts;
    tokenizers_ = file.tokenizers;
  }

  /// The variant of the transformers that the folder came with, where it has their config.
  std::optional<Variant> own_variant(PartKind kind) const {
    if (layout_ != ModelLayout::diffusers) return {};
    for (const char* part : {"transformer", "transformer_2"}) {
      const fs::path file = folder_ / part / "config.json";
      if (is_named(file)) return Variant::of(kind, Config(file), is_listed("transformer_2"));
    }
    return {};
  }

  /// A transformer of another variant than the folder's brings its own schedule.
  void follow_transformers() {
    bool is_new_variant = false;
    const auto first = opened_.find(opened_.contains("transformer") ? "transformer" : "transformer_2");
    if (first != opened_.end()) {
      const bool had_two =
          is_listed("transformer_2") || (layout_ == ModelLayout::wans_own && is_named(folder_ / "low_noise_model"));
      const Variant variant = Variant::of(first->second.kind, first->second.config, had_two || has("transformer_2"));
      const std::optional<Variant> own = own_variant(first->second.kind);
      const fs::path file = folder_ / "scheduler/scheduler_config.json";
      const bool has_scheduler = layout_ != ModelLayout::single_file && is_named(file);
      is_new_variant = own && own->name != variant.name;
      if (!own && has_scheduler && first->second.kind == PartKind::flux_transformer) {
        is_new_variant = Config(file).flag("use_dynamic_shifting", false) != variant.shifts_by_size;
      }
      if (is_new_variant || !has_scheduler) scheduler_ = variant.scheduler();
    }
    if (!index_.text("_class_name", "").starts_with("Wan")) return;
    index_ =
        wan_folder::fitted_index(*this, opened_.contains("vae") || layout_ == ModelLayout::single_file, is_new_variant);
    if (!is_listed("image_encoder")) paths_["image_encoder"].clear();
  }

  fs::path own_tokenizer(const std::string& part) const {
    return layout_ == ModelLayout::wans_own ? wan_folder::tokenizer(folder_) : folder_ / part;
  }

  /// A flag's, or else the folder's, or else the one in the encoder's file.
  fs::path tokenizer_place(const std::string& part) const {
    if (tokenizers_.contains(part)) return tokenizers_.at(part);
    const auto encoder = paths_.find(encoder_of(part));
    const bool is_embedded =
        !is_named(own_tokenizer(part)) && encoder != paths_.end() && has_embedded_tokenizer(encoder->second);
    return is_embedded ? encoder->second : own_tokenizer(part);
  }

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
  ModelLayout layout_;
  fs::path folder_;  // beside a single file, that of the published model, or empty
  Config index_;
  std::optional<Config> scheduler_;             // where it is not the folder's
  std::map<std::string, fs::path> paths_;       // of the parts that are not where diffusers keeps them
  std::map<std::string, fs::path> tokenizers_;  // likewise
  Parts opened_;
  std::vector<std::string> warnings_;
  mutable std::map<std::string, std::string> leftovers_;  // a warning for each part that was asked for and has some
};

}  // namespace

std::shared_ptr<const ModelFiles> open_model_files(const ModelRequest& request) {
  std::error_code unreadable;
  if (!fs::is_directory(request.folder, unreadable))
    return std::make_shared<StoredModel>(request, ModelLayout::single_file);
  const bool has_index = is_named(request.folder / "model_index.json");
  require_input(has_index || wan_folder::is_one(request.folder),
                "--model {} has no model_index.json, and is not one of Wan's own folders. Name the top folder of a "
                "model in either layout, or a transformer's file",
                request.folder.string());
  return std::make_shared<StoredModel>(request, has_index ? ModelLayout::diffusers : ModelLayout::wans_own);
}

}  // namespace upslope
