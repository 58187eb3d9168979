#include "upslope/train/saving.h"

#include <cmath>

#include "upslope/io/json.h"
#include "upslope/io/pending_file.h"
#include "upslope/io/safetensors.h"
#include "upslope/nn/matrix.h"
#include "upslope/train/data/preprocess.h"
#include "upslope/train/draws.h"

namespace upslope::train {
namespace {

using State = ShardedAdam::State;

constexpr const char* checkpoint_key = "upslope_checkpoint";
constexpr int checkpoint_version = 1;

struct Section {
  State state;
  std::string prefix;
};

std::vector<Section> checkpoint_sections() {
  return {{State::weight, "weight/"}, {State::mean, "mean/"}, {State::square, "square/"}};
}

std::string as_text(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

/// `up_scale` multiplies the adapters' second factors.
void write_tensors(Trainer& trainer, const std::filesystem::path& path, const std::vector<Section>& sections,
                   const std::map<std::string, std::string>& metadata, float up_scale = 1) {
  std::optional<PendingFile> file;
  if (trainer.world().rank() == 0) {
    std::vector<std::pair<std::string, Shape>> tensors;
    for (const Section& section : sections) {
      for (const LearnedWeight& weight : trainer.optimiser().weights()) {
        tensors.emplace_back(section.prefix + weight.name, weight.values.shape());
      }
    }
    file.emplace(path).write(safetensors_header(tensors, metadata));
  }
  const auto write = [&](const LearnedWeight& weight, const Tensor& x) {
    if (!file) return;
    std::vector<float> values = x.to_host();
    const float scale = weight.name.ends_with(adapter_up_ending) ? up_scale : 1;
    for (float& value : values) value *= scale;
    require<Error>(std::ranges::all_of(values, [](float value) { return std::isfinite(value); }),
                   "{} is not finite after step {}, so {} was not written. Try a lower --learning_rate", weight.name,
                   trainer.position().steps, path.string());
    file->write({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)});
  };
  for (const Section& section : sections) trainer.optimiser().visit(section.state, write);
  if (file) file->commit();
}

/// A model is known by the bias of its last layer, wherever its folder has moved to.
std::string model_digest(const Trainer& trainer) {
  const Model& model = trainer.model();
  const Geometry sizes = model.geometry();
  const Shape shape{sizes.patch * sizes.patch * sizes.channels};
  const Weight bias = model.weights(model.experts()[0]).take("proj_out.bias", shape);
  const std::vector<float> values = nn::load(bias, trainer.device(), DType::f32).to_host();
  return fmt::format("{:016x}",
                     digest_of({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)}));
}

/// What a run must keep from its first step to its last.
Json identity_of(const Trainer& trainer) {
  return {{"model", model_digest(trainer)}, {"data", fmt::format("{:016x}", trainer.clips().digest())}};
}

void compare_with_saved(const Trainer& trainer, const Json& saved, const std::filesystem::path& path,
                        Listener& listener) {
  constexpr std::string_view remedy = "Give the same to go on with it, or another --output_dir to start anew";
  const Json identity = identity_of(trainer);
  for (const auto& [flag, digest] : identity.items()) {
    require_input(saved.at("identity").at(flag) == digest, "{} is of a run with another --{}. {}", path.string(), flag,
                  remedy);
  }
  const Json recipe = trainer.recipe();
  const Json& before = saved.at("recipe");
  for (const char* flag : {"lora_rank", "lora_alpha", "lora_target_modules", "seed"}) {
    require_input(before.value(flag, Json()) == recipe.value(flag, Json()), "{} is of a run with --{} {}, not {}. {}",
                  path.string(), flag, excerpt(before.value(flag, Json())), excerpt(recipe.value(flag, Json())),
                  remedy);
  }
  for (const auto& [flag, value] : recipe.items()) {
    const Json earlier = before.value(flag, value);
    if (earlier != value)
      listener.note(fmt::format("--{} was {}, and is now {}", flag, excerpt(earlier), excerpt(value)));
  }
}

Position saved_position(const Trainer& trainer, const Safetensors& file, Listener& listener) {
  const std::string name = file.path();
  const auto found = file.metadata().find(checkpoint_key);
  require_input(found != file.metadata().end(), "{} is no checkpoint of `upslope train`. Give another --output_dir",
                name);
  const Json saved = parse_json_object(found->second, name);
  try {
    require_input(saved.at("version") == checkpoint_version,
                  "{} is a checkpoint of version {}, but this Upslope reads version {}. Use the one that wrote it",
                  name, excerpt(saved.at("version")), checkpoint_version);
    compare_with_saved(trainer, saved, file.path(), listener);
    const auto count_of = [&](const char* key) {
      const Json& count = saved.at(key);
      require_input(count.is_number_unsigned() && count < uint64_t{1} << 60,
                    "{} is damaged: its {} are {}. Restore it, or remove it to start anew", name, key, excerpt(count));
      return count.get<int64_t>();
    };
    return {count_of("steps"), count_of("examples")};
  } catch (const Json::exception& error) {
    throw InputError("{} is damaged ({}). Restore it, or remove it to start anew", name, error.what());
  }
}

}  // namespace

void save_checkpoint(Trainer& trainer, const std::filesystem::path& path) {
  const Json saved{{"version", checkpoint_version},
                   {"steps", trainer.position().steps},
                   {"examples", trainer.position().examples},
                   {"identity", identity_of(trainer)},
                   {"recipe", trainer.recipe()}};
  write_tensors(trainer, path, checkpoint_sections(), {{checkpoint_key, as_text(saved)}});
}

void load_checkpoint(Trainer& trainer, const std::filesystem::path& path, Listener& listener) {
  const Safetensors file(path);
  trainer.resume_at(saved_position(trainer, file, listener));
  for (const Section& section : checkpoint_sections()) {
    trainer.optimiser().load(section.state, [&](const LearnedWeight& weight) {
      Weight saved = file.weight(section.prefix + weight.name);
      require_input(saved.shape() == weight.values.shape(),
                    "{} has {} as {}, but this model needs {}. Give the --model that it was trained from",
                    path.string(), weight.name, saved.shape(), weight.values.shape());
      return saved;
    });
  }
}

void save_lora(Trainer& trainer, const std::filesystem::path& path) {
  const Recipe& recipe = trainer.recipe();
  write_tensors(trainer, path, {{State::weight, "transformer."}}, {{"format", "pt"}},
                static_cast<float>(recipe.lora_alpha / static_cast<double>(recipe.lora_rank)));
}

void save_transformer(Trainer& trainer, const std::filesystem::path& folder) {
  if (trainer.world().rank() == 0) {
    make_output_folder(folder);
    Json config = Trainable::of(trainer.model()).facts().transformer.json();
    config.emplace("_class_name", "WanTransformer3DModel");
    PendingFile file(folder / "config.json");
    file.write(as_text(config, 2) + "\n");
    file.commit();
  }
  write_tensors(trainer, folder / "diffusion_pytorch_model.safetensors", {{State::weight, ""}}, {{"format", "pt"}});
}

}  // namespace upslope::train
