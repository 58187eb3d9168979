#include "upslope/engine/job_record.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "upslope/core/build_id.h"
#include "upslope/core/error.h"
#include "upslope/io/digest.h"
#include "upslope/io/known_files.h"
#include "upslope/io/layouts/component_files.h"

namespace upslope {
namespace {

namespace fs = std::filesystem;

/// JSON holds only UTF-8, which a file's name need not be.
std::string as_text(const std::string& name) {
  return Json::parse(Json(name).dump(-1, ' ', false, Json::error_handler_t::replace));
}

std::string name_of(const fs::path& path) {
  const fs::path whole = fs::absolute(path).lexically_normal();
  return as_text(whole.has_filename() ? whole.filename() : whole.parent_path().filename());
}

std::vector<fs::path> files_of(const ModelSource& source, const Model& model) {
  if (source.flag == "model") return model.files();
  std::vector<fs::path> files = weight_files(source.path, source.flag);
  if (!files.empty() || !fs::is_directory(source.path)) return files;
  for (const auto& entry : fs::directory_iterator(source.path)) {  // A folder with no weights holds a tokenizer.
    if (entry.is_regular_file()) files.push_back(entry.path());
  }
  std::ranges::sort(files);
  return files;
}

std::string fingerprint_of_files(const std::vector<fs::path>& files) {
  std::string joined;
  for (const fs::path& file : files) joined += fingerprint_of_file(file);
  return files.size() == 1 ? joined : digest_of(std::as_bytes(std::span(joined)));
}

/// A single file stands in the record as text, and several as a list.
void add_files(Json& record, const std::string& flag, std::vector<fs::path> files,
               const std::vector<std::string>& digests) {
  files.resize(digests.size());  // A picture that came as pixels has no file.
  Json names;
  for (size_t i = 0; i < files.size(); ++i) {
    names.push_back(files[i].empty() ? "" : name_of(files[i]));
    if (std::error_code unreadable; fs::is_regular_file(files[i], unreadable)) remember_file(digests[i], files[i]);
  }
  record[flag] = files.size() == 1 ? names[0] : names;
  record["digests"][flag] = files.size() == 1 ? Json(digests[0]) : Json(digests);
}

/// Returns the record of a job that only decodes. With the model that made the latents, it is their job's record. With
/// another model, the latents are recorded as an input.
Json decoding_record(Json record, const Model& model, const JobPlan& plan) {
  Json saved = plan.record.is_object() ? plan.record : Json::object();
  const Json& digests = saved.contains("digests") ? saved["digests"] : Json();
  bool is_same_model = true;
  for (const auto& [component, digest] : record["digests"].items()) {
    is_same_model = is_same_model && digests.contains(component) && digests[component] == digest;
  }
  if (is_same_model) {
    saved.erase("output_type");
    record = std::move(saved);
  } else {
    const Json settings = plan.settings;
    for (const auto& [name, value] : settings.items()) {
      if (saved.contains(name)) record[name] = value;
    }
    add_files(record, "from_latents", {plan.latents_file}, {fingerprint_of_file(plan.latents_file)});
  }
  record.update((size_options() + model.decoding_options()).record(plan.settings));
  return record;
}

}  // namespace

Json sizes_of(std::span<const Picture> pictures) {
  Json sizes;
  for (const Picture& picture : pictures) sizes.push_back({picture.height, picture.width});
  return sizes;
}

std::vector<std::string> digests_of(std::span<const Picture> pictures) {
  std::vector<std::string> digests;
  for (const Picture& picture : pictures) {
    std::string& digest = digests.emplace_back(digest_of(std::as_bytes(std::span(picture.pixels))));
    if (picture.alpha.empty()) continue;
    digest += digest_of(std::as_bytes(std::span(picture.alpha)));
    digest = digest_of_text(digest);
  }
  return digests;
}

void record_lora(Json& record, const ModelSource& lora, const std::string& digest) {
  record[lora.flag].push_back(fmt::format("{}:{}", name_of(lora.path), lora.strength));
  record["digests"][lora.flag].push_back(digest);
}

Json model_record(const Model& model, const Arguments& arguments) {
  Json record{{"upslope", UPSLOPE_VERSION}, {"model", as_text(model.name())}, {"digests", Json::object()}};
  for (const ModelSource& source : model.sources()) {
    if (source.path.empty()) {
      record[source.flag] = "none";
      continue;
    }
    const std::string digest = fingerprint_of_files(files_of(source, model));
    remember_file(digest, source.path);
    if (source.flag.starts_with("lora")) {
      record_lora(record, source, digest);
    } else {
      if (source.flag != "model") record[source.flag] = name_of(source.path);
      record["digests"][source.flag] = digest;
    }
  }
  if (const std::string named = arguments.text("model", ""); !named.empty() && !fs::exists(named)) {
    record["model"] = as_text(named);
    if (arguments.has("hub")) record["hub"] = arguments.text("hub", "");
  }
  return record;
}

std::string transformer_fingerprint(const Model& model) {
  std::vector<fs::path> files;
  for (const std::string& component : model.transformer_names()) {
    const auto given = std::ranges::find(model.sources(), component, &ModelSource::flag);
    const bool is_replaced = given != model.sources().end();
    for (const fs::path& file : is_replaced ? files_of(*given, model) : model.files()) {
      if ((is_replaced || file.parent_path().filename() == component) && file.extension() != ".json")
        files.push_back(file);
    }
  }
  return fingerprint_of_files(files.empty() ? model.files() : files);
}

Json job_record(Json record, const Model& model, const JobPlan& plan, DType dtype, const ParallelConfig& parallel) {
  record["dtype"] = format_as(dtype);
  if (plan.saved_latents) {
    record = decoding_record(std::move(record), model, plan);
  } else {
    const Settings& settings = plan.settings;
    record.update(settings);
    const SchedulerConfig& scheduler = model.scheduler();
    if ((scheduler.dynamic || scheduler.shift_above_480p) && settings.flow_shift == model.default_shift(settings)) {
      record["use_dynamic_shifting"] = true;
    }
    for (const auto& [name, pictures] : plan.inputs) {
      std::vector<std::string> digests = digests_of(pictures);
      if (model.is_clip(name)) digests = {digest_of_text(fmt::to_string(fmt::join(digests, "")))};
      add_files(record, name, plan.input_files.contains(name) ? plan.input_files.at(name) : std::vector<fs::path>(),
                digests);
    }
    // Only PipeFusion is recorded, since the other kinds of parallelism do not change the result.
    if (parallel.pipeline_patches > 1) {
      record.update({{"num_pipeline_patch", parallel.pipeline_patches},
                     {"warmup_steps", parallel.warmup_steps},
                     {"ulysses_degree", parallel.ulysses},
                     {"ring_degree", parallel.ring}});
    }
  }
  if (plan.outputs_latents) record["output_type"] = "latent";
  return record;
}

std::string flag_that_differs(const Json& record, const Json& other) {
  const auto inputs_of = [](const Json& whole) {
    Json inputs = whole.at("digests");
    for (const auto& [flag, value] : whole.items()) {
      if (flag == "dtype" || flag == "num_pipeline_patch" || flag == "warmup_steps" || flag.ends_with("_degree")) {
        inputs[flag] = value;
      }
      if (!flag.starts_with("lora")) continue;
      for (const Json& word : value) {
        const auto& named = word.get_ref<const std::string&>();
        inputs[flag].push_back(named.substr(named.rfind(':') + 1));
      }
    }
    return inputs;
  };
  const Json differences = Json::diff(inputs_of(record), inputs_of(other));
  if (differences.empty()) return "";
  const std::string path =
      // The last difference is the cause, since replacing a component also changes the model's digest.
      differences.back()["path"];
  return path.substr(1, path.find('/', 1) - 1);
}

std::string from_first_rank(std::string bytes, HostCommunicator& hosts) {
  // all_gather gives every rank a piece from each, so the pieces are small.
  constexpr size_t piece = size_t{1} << 16;
  bytes.resize(hosts.gather(bytes.size())[0]);
  std::vector<std::byte> gathered;
  for (size_t start = 0; start < bytes.size(); start += piece) {
    const auto part = std::as_writable_bytes(std::span(bytes)).subspan(start, std::min(piece, bytes.size() - start));
    gathered.resize(part.size() * hosts.size());
    hosts.all_gather(part, gathered);
    std::copy_n(gathered.begin(), part.size(), part.begin());
  }
  return bytes;
}

void follow_first_rank(JobPlan& plan, const Model& model, HostCommunicator& hosts) {
  const Json first = Json::parse(from_first_rank(Json::array({plan.record, plan.settings}).dump(), hosts));
  const std::string flag = flag_that_differs(first[0], plan.record);
  require_input(flag.empty(), "--{} is not the same on rank {} as on rank 0. Give every host the same", flag,
                hosts.rank());
  plan.record = first[0];
  plan.settings = model.settings_in(first[1], {.input_counts = plan.settings.input_counts});
}

std::vector<fs::path> files_read_by(const Model& model) {
  std::vector<fs::path> all;
  for (const ModelSource& source : model.sources()) {
    const std::vector<fs::path> files = files_of(source, model);
    all.insert(all.end(), files.begin(), files.end());
  }
  return all;
}

}  // namespace upslope
