#include "upslope/train/saving.h"

#include <algorithm>
#include <cmath>

#include "upslope/io/json.h"
#include "upslope/io/pending_file.h"
#include "upslope/io/safetensors.h"
#include "upslope/train/data/folders.h"
#include "upslope/train/saved_run.h"

namespace upslope::train {
namespace {

using State = ShardedAdam::State;
using Metadata = std::map<std::string, std::string>;

constexpr const char* training_key = "upslope_training";

/// One state of the learned weights, as a file holds it.
struct Section {
  State state;
  /// Returns an empty name for a weight that is left out.
  std::function<std::string(const LearnedWeight&)> name_of;
  float up_scale = 1;  // This multiplies the adapters' up factors (lora_B).

  std::vector<float> values_of(const LearnedWeight& weight, const Tensor& x) const {
    std::vector<float> values = x.to_host();
    const float scale = weight.name.ends_with(adapter_up_ending) ? up_scale : 1;
    for (float& value : values) value *= scale;
    return values;
  }
};

Section checkpoint_section(State state) {
  static constexpr std::array prefixes{"weight/", "mean/", "square/"};
  return {state,
          [=](const LearnedWeight& weight) { return prefixes[static_cast<size_t>(state)] + weight.unique_name(); }};
}

Section result_section(const Trainer& trainer, const ResultFile& file) {
  const TrainingConfig& config = trainer.config();
  if (config.lora_rank == 0) return {State::weight, &LearnedWeight::name};
  const auto name_of = [file, renamed = trainer.model().training_info().comfyui_name](const LearnedWeight& weight) {
    if (weight.transformer != file.transformer) return std::string();
    return file.is_for_comfyui ? "diffusion_model." + renamed(weight.name) : "transformer." + weight.name;
  };
  return {State::weight, name_of, static_cast<float>(config.lora_alpha / static_cast<double>(config.lora_rank))};
}

std::string as_text(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

std::vector<std::pair<std::string, Shape>> shapes_in(Trainer& trainer, std::span<const Section> sections) {
  std::vector<std::pair<std::string, Shape>> tensors;
  for (const Section& section : sections) {
    for (const LearnedWeight& weight : trainer.optimiser().weights()) {
      if (std::string name = section.name_of(weight); !name.empty())
        tensors.emplace_back(std::move(name), weight.values.shape());
    }
  }
  return tensors;
}

void write_tensors(Trainer& trainer, const std::filesystem::path& path, std::span<const Section> sections,
                   const Metadata& metadata) {
  std::optional<PendingFile> file;
  if (trainer.world().rank() == 0)
    file.emplace(path, "--output_dir").write(safetensors_header(shapes_in(trainer, sections), metadata));
  for (const Section& section : sections) {
    trainer.optimiser().visit(section.state, [&](const LearnedWeight& weight, const Tensor& x) {
      if (!file || section.name_of(weight).empty()) return;
      const std::vector<float> values = section.values_of(weight, x);
      require<Error>(std::ranges::all_of(values, [](float value) { return std::isfinite(value); }),
                     "{} is not finite after step {}, so {} was not written. Try a lower --learning_rate", weight.name,
                     trainer.position().steps, path.string());
      file->write({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)});
    });
  }
  if (file) file->commit();
}

/// People share LoRAs, so the metadata has no path and no caption.
Metadata result_metadata(const Trainer& trainer, const Identity& identity) {
  if (trainer.config().lora_rank == 0) return {{"format", "pt"}};
  Json training = SavedRun::of(trainer, identity).json();
  training.erase("version");
  return {{"format", "pt"},
          {"base_model", trainer.model().name()},
          {"steps", std::to_string(trainer.position().steps)},
          {training_key, as_text(training)}};
}

void write_transformer_config(const Model& model, const std::filesystem::path& path) {
  const std::optional<Config> config = model.training_info().transformer;
  if (!config || lexists(path)) return;
  PendingFile file(path, "--output_dir");
  file.write(as_text(config->json(), 2) + "\n");
  file.commit();
}

std::optional<Safetensors> open_if_safetensors(const std::filesystem::path& path) {
  try {
    return Safetensors(path);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

bool has_tensors_of_result(Trainer& trainer, const Safetensors& file, const Section& section) {
  const Metadata own = result_metadata(trainer, {});
  const auto tensors = shapes_in(trainer, {&section, 1});
  const auto is_in_file = [&](const std::pair<std::string, Shape>& tensor) {
    const auto found = file.entries().find(tensor.first);
    return found != file.entries().end() && found->second.shape == tensor.second && found->second.dtype == "F32";
  };
  return file.entries().size() == tensors.size() && std::ranges::all_of(tensors, is_in_file) &&
         std::ranges::all_of(file.metadata(), [&](const auto& entry) { return own.contains(entry.first); });
}

}  // namespace

void save_checkpoint(Trainer& trainer, const Identity& identity, const std::filesystem::path& path) {
  std::array<Section, ShardedAdam::all_states.size()> sections{};
  std::ranges::transform(ShardedAdam::all_states, sections.begin(), checkpoint_section);
  write_tensors(trainer, path, sections, {{SavedRun::metadata_key, as_text(SavedRun::of(trainer, identity).json())}});
}

void load_checkpoint(Trainer& trainer, const std::filesystem::path& path) {
  const Safetensors file(path);
  for (const State state : ShardedAdam::all_states) {
    trainer.optimiser().load(state, [&](const LearnedWeight& weight) {
      Weight saved = file.weight(checkpoint_section(state).name_of(weight));
      require_input(saved.shape() == weight.values.shape(),
                    "{} has {} as {}, but this model needs {}. Give the --model that it was trained from",
                    path.string(), weight.name, saved.shape(), weight.values.shape());
      return saved;
    });
  }
}

std::vector<ResultFile> result_files(const Trainer& trainer, const std::filesystem::path& folder,
                                     std::optional<int64_t> step) {
  if (trainer.config().lora_rank == 0) {
    if (step) return {};
    return {{folder / "transformer" / "diffusion_pytorch_model.safetensors"}};
  }
  const size_t count = trainer.transformers().size();
  const auto name_of = [&](size_t transformer) {
    return fmt::format("{}{}.safetensors", lora_flag(transformer, count), step ? fmt::format("-{}", *step) : "");
  };
  std::vector<ResultFile> files;
  files.reserve(2 * count);
  for (size_t i = 0; i < count; ++i) files.push_back({folder / name_of(i), i});
  if (trainer.model().training_info().comfyui_name == nullptr) return files;
  for (size_t i = 0; i < count; ++i) files.push_back({folder / "comfyui" / name_of(i), i, true});
  return files;
}

void save_result(Trainer& trainer, const Identity& identity, const ResultFile& file) {
  if (trainer.world().rank() == 0) {
    make_output_folder(file.path.parent_path());
    if (trainer.config().lora_rank == 0)
      write_transformer_config(trainer.model(), file.path.parent_path() / "config.json");
  }
  write_tensors(trainer, file.path, std::array{result_section(trainer, file)}, result_metadata(trainer, identity));
}

bool is_lora_of(const Trainer& trainer, const Identity& identity, const std::filesystem::path& path) {
  const std::optional<Safetensors> file = open_if_safetensors(path);
  if (!file || !file->metadata().contains(training_key)) return false;
  const Json found = Json::parse(file->metadata().at(training_key), nullptr, false);
  const Json own = SavedRun::of(trainer, identity).json();
  return std::ranges::all_of(std::array{"/identity", "/recipe/seed"}, [&](const char* key) {
    const Json::json_pointer place(key);
    return found.contains(place) && found.at(place) == own.at(place);
  });
}

ResultMatch compare_result(Trainer& trainer, const ResultFile& file, const std::filesystem::path& checkpoint) {
  // This run never writes shards, so an index belongs to another transformer.
  if (lexists(file.path.string() + ".index.json")) return ResultMatch::other;
  if (!lexists(file.path)) return ResultMatch::absent;
  const Section section = result_section(trainer, file);
  const std::optional<Safetensors> found = open_if_safetensors(file.path);
  if (!found || !has_tensors_of_result(trainer, *found, section)) return ResultMatch::other;
  const Safetensors saved(checkpoint);
  for (const LearnedWeight& weight : trainer.optimiser().weights()) {
    const std::string name = section.name_of(weight);
    if (name.empty()) continue;
    const Weight master = saved.weight(checkpoint_section(State::weight).name_of(weight));
    const std::vector<float> values = section.values_of(weight, master.upload(trainer.device(), DType::f32));
    if (!std::ranges::equal(found->weight(name).slices()[0].bytes, std::as_bytes(std::span(values))))
      return ResultMatch::other_values;
  }
  return ResultMatch::same;
}

}  // namespace upslope::train
