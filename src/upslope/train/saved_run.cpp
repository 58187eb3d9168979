#include "upslope/train/saved_run.h"

#include "upslope/io/safetensors.h"

namespace upslope::train {
namespace {

constexpr std::string_view same_or_anew = "Give the same to go on with it, or another --output_dir to start anew";

void require_same_inputs(const Identity& saved, const Identity& present, const std::string& name) {
  require_input(saved.model == present.model, "{} is of a run with another --model or --transformer. {}", name,
                same_or_anew);
  require_input(saved.data == present.data, "{} is of a run with another --data. {}", name, same_or_anew);
  require_input(saved.lora == present.lora, "{} is of a run with {} --lora. {}", name,
                saved.lora.empty() ? "no" : "another", same_or_anew);
}

}  // namespace

SavedRun SavedRun::of(const Trainer& trainer, const Identity& identity) {
  Json config = trainer.config();
  config["dtype"] = format_as(trainer.dtype());
  if (!config.contains("flow_shift")) config["flow_shift"] = "by size";
  return {newest_version, trainer.position(), identity, std::move(config)};
}

Json SavedRun::json() const {
  return {{"version", version},
          {"steps", position.steps},
          {"examples", position.examples},
          {"identity",
           {{"model", identity.model},
            {"data", identity.data},
            {"lora", identity.lora},
            {"lora_is_merged", identity.lora_is_merged}}},
          {"recipe", config}};
}

std::optional<SavedRun> SavedRun::read(const std::filesystem::path& checkpoint) {
  if (!lexists(checkpoint)) return std::nullopt;
  const Safetensors file(checkpoint);
  const std::string name = checkpoint;
  const auto found = file.metadata().find(metadata_key);
  require_input(found != file.metadata().end(), "{} is no checkpoint of `upslope train`. Give another --output_dir",
                name);
  const Json saved = parse_json_object(found->second, name);
  const auto count_of = [&](const Json& object, const char* key, uint64_t most) {
    const Json& count = object.at(key);
    require_input(count.is_number_unsigned() && count <= most,
                  "{} is damaged: it has {} for `{}`. Restore it, or remove it to start anew", name, excerpt(count),
                  key);
    return count.get<int64_t>();
  };
  try {
    constexpr uint64_t most = uint64_t{1} << 60;
    const int64_t version = count_of(saved, "version", most);
    require_input(version >= 1 && version <= newest_version,
                  "{} is a checkpoint of version {}, but this Upslope reads up to {}. Use the one that wrote it", name,
                  version, newest_version);
    count_of(saved.at("recipe"), "seed", INT64_MAX);
    const Json& identity = saved.at("identity");
    return SavedRun{version,
                    {count_of(saved, "steps", most), count_of(saved, "examples", most)},
                    {identity.at("model").get<std::string>(), identity.at("data").get<std::string>(),
                     identity.value("lora", ""), identity.value("lora_is_merged", false)},
                    saved.at("recipe")};
  } catch (const Json::exception& error) {
    throw InputError("{} is damaged ({}). Restore it, or remove it to start anew", name, error.what());
  }
}

void SavedRun::require_resumable(const Trainer& trainer, const Identity& present, const std::string& name,
                                 Listener& listener) const {
  require_same_inputs(identity, version == 1 ? identity_in_version_1(trainer) : present, name);
  const Json given = of(trainer, present).config;
  for (const char* flag : {"lora_rank", "lora_alpha", "lora_target_modules", "seed", "validation_split"}) {
    const Json earlier = config.value(flag, Json(0));
    require_input(earlier == given.value(flag, Json(0)), "{} is of a run with --{} {}, not {}. {}", name, flag,
                  excerpt(earlier), excerpt(given.value(flag, Json(0))), same_or_anew);
  }
  for (const auto& [flag, value] : given.items()) {
    const Json earlier = config.value(flag, value);
    if (earlier == value) continue;
    require_input(position.steps < trainer.config().max_train_steps,
                  "{0} is at step {1} already, so nothing would be trained with --{2} {3}, which was {4}. Give a "
                  "--max_train_steps above {1} to go on, or another --output_dir to start anew",
                  name, position.steps, flag, excerpt(value), excerpt(earlier));
    listener.note(fmt::format("--{} was {}, and is now {}", flag, excerpt(earlier), excerpt(value)));
  }
  if (version > 1) return;
  listener.note(
      fmt::format("{} is of version 1, which cannot tell whether weights, latents or --lora have changed", name));
}

}  // namespace upslope::train
