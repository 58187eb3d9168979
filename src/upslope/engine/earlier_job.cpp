#include "upslope/engine/earlier_job.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "upslope/core/error.h"
#include "upslope/engine/input_flags.h"
#include "upslope/engine/job_flags.h"
#include "upslope/engine/model_flags.h"
#include "upslope/engine/output.h"
#include "upslope/engine/shortcut_flags.h"
#include "upslope/io/formats/tensor_file.h"
#include "upslope/io/known_files.h"
#include "upslope/io/mapped_file.h"
#include "upslope/io/media/comment.h"
#include "upslope/io/output_folders.h"
#include "upslope/models/registry.h"

namespace upslope {
namespace {

namespace fs = std::filesystem;

/// Returns the record's JSON text, or an empty string if the file holds none.
std::string record_text_in(const fs::path& path) {
  const MappedFile file(path);
  const std::string_view bytes = file.text();
  try {
    if (const auto comment = comment_in(bytes)) return *comment;
  } catch (const Error& error) {
    throw InputError("{} is damaged: {}. Copy it again", path.string(), error.what());
  }
  // A safetensors file's header follows eight bytes of its length.
  if (!bytes.substr(0, 9).ends_with(std::string_view("\0{", 2)))
    return bytes.starts_with('{') ? std::string(bytes) : "";
  return read_tensor_file(path).metadata[settings_key];
}

bool is_lora_flag(const std::string& flag) { return flag.starts_with("lora"); }

Json as_list(const Json& value) { return value.is_array() ? value : Json::array({value}); }

}  // namespace

EarlierJob::EarlierJob(const Arguments& given) : given_(given), values_(given.values()) {
  const bool decodes = given.has("from_latents");
  if (!given.has("settings_from") && (!decodes || given.has("model"))) return;
  require_input(!decodes || !given.has("settings_from"),
                "--settings_from cannot change the latents of --from_latents. Leave one of them out");
  flag_ = decodes ? "from_latents" : "settings_from";
  file_ = given.text(flag_, "");
  const std::string text = record_text_in(file_);
  if (text.starts_with('{')) record_ = parse_json_object(text, "the metadata of " + file_.string());
  require_input(record_.contains("model"), "--{} {} does not say what made it. {}", flag_, file_.string(),
                decodes ? "Name the --model that did"
                        : "Name a result as Upslope wrote it without --no_metadata, or a report of --json");
  try {
    take_model(!decodes);
    if (!decodes) take_settings();
  } catch (const Json::exception& error) {
    throw InputError("the metadata of {} is damaged ({}). Give its settings as flags", file_.string(), error.what());
  }
}

std::string EarlierJob::find(const std::string& flag, const std::string& name, const std::string& digest) const {
  // A record may come from anyone, so any folder in its file names is ignored.
  const fs::path plain = fs::path(name).filename();
  std::vector<fs::path> places{remembered_file(digest)};
  if (!plain.empty()) places.insert(places.end(), {plain, file_.parent_path() / plain});
  if (flag == "model" && plain == demo_folder().filename()) places.push_back(demo_folder());
  std::error_code unreadable;
  const auto found = std::ranges::find_if(places, [&](const fs::path& place) { return fs::exists(place, unreadable); });
  require_input(found != places.end(), "--{} {} was made with {}, which cannot be found. Say where it is with --{}",
                flag_, file_.string(), plain.empty() ? "a picture" : quote(plain.string()), flag);
  return *found;
}

void EarlierJob::take_file(const std::string& flag) {
  if (!is_open(flag)) return;
  const Json digests = record_.value("digests", Json::object());
  const auto words = as_list(record_[flag]).get<std::vector<std::string>>();
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    const size_t strength = is_lora_flag(flag) ? std::min(word.rfind(':'), word.size()) : word.size();
    const std::string digest = digests.contains(flag) ? as_list(digests[flag]).at(i).get<std::string>() : "";
    const bool is_on_hub = flag == "model" && word.find('/') != std::string::npos && !fs::exists(word);
    values_[flag].push_back(
        is_on_hub || word == "none" ? word : find(flag, word.substr(0, strength), digest) + word.substr(strength));
  }
  if (digests.contains(flag)) found_.push_back(flag);
}

void EarlierJob::take_setting(const std::string& flag) {
  if (!is_open(flag) || record_[flag] == false) return;
  for (const Json& value : as_list(record_[flag])) {
    values_[flag].push_back(value.is_string() ? value.get<std::string>() : value.dump());
  }
}

void EarlierJob::take_model(bool with_loras) {
  take_file("model");
  for (const Flag& flag : without(model_flags(), {"model"})) {
    if (flag.name == "hub") {
      take_setting(flag.name);
    } else if (is_lora_flag(flag.name)) {
      if (with_loras) take_file(flag.name);
    } else {
      take_file(flag.name);
      // A model's digest leaves out the components that are replaced, so replacing one more changes it.
      if (given_.has(flag.name) && !record_.contains(flag.name)) std::erase(found_, "model");
    }
  }
}

// A setting that was derived from a flag that is now given, or from the size, must be derived again.
void EarlierJob::drop_derived_settings() {
  if (given_.has("prompt_file")) record_.erase("prompt");
  const SettingsTable options = all_options();
  for (const SettingsTable::Row& row : options.rows()) {
    if (given_.has(row.follows)) record_.erase(row.name);
  }
  if (given_.has("num_inference_steps")) record_.erase("timesteps");
  if (given_.has("timesteps")) record_.erase("num_inference_steps");
  if (given_.has("timesteps") && !record_.contains("timesteps")) record_.erase("sampler");
  if (given_.has("timesteps") || record_.contains("timesteps") || record_.value("use_dynamic_shifting", false)) {
    record_.erase("flow_shift");
  }
  // The record already lists the shortcuts that the preset chose, and the ratios of a MagCache file.
  for (const char* flag : {"preset", "magcache"}) record_.erase(flag);
}

void EarlierJob::take_settings() {
  for (const char* flag : {"dtype", "fps", "height", "width"}) take_setting(flag);
  const fs::path output = given_.text("output", "output.safetensors");
  if (ending_of(output) == ".safetensors" || names_a_folder(output)) take_setting("output_type");
  if (record_.contains("from_latents")) {
    take_file("from_latents");
    return;
  }
  require_input(record_.contains("seed") || given_.has("seed"),
                "--settings_from {} has no seed, since its noise came from its caller. Give --seed", file_.string());

  drop_derived_settings();
  for (const Flag& flag : input_flags()) take_file(flag.name);
  for (const Flag& flag : setting_flags()) {
    if (!values_.contains(flag.name)) take_setting(flag.name);
  }
  if (const Flags shortcuts = shortcut_flags(); !given_.has_any(shortcuts)) {
    for (const Flag& flag : shortcuts) take_setting(flag.name);
  }
  if (record_.value("num_pipeline_patch", 1) > 1) {
    for (const char* flag : {"num_pipeline_patch", "warmup_steps", "ulysses_degree", "ring_degree"}) take_setting(flag);
  }
}

void EarlierJob::require_same_files(const Json& record) const {
  for (const std::string& flag : found_) {
    require_input(record.at("digests").value(flag, Json()) == record_["digests"][flag],
                  "--{0} {1} was made with another --{2} than {3} is now. Name the one to use with --{2}", flag_,
                  file_.string(), flag, fmt::join(values_.at(flag), " "));
  }
}

}  // namespace upslope
