#include "upslope/models/model.h"

#include <algorithm>
#include <cmath>

#include "upslope/nn/patches.h"

namespace upslope {
namespace {

constexpr int64_t most_tokens = int64_t{1} << 20;

int64_t round_side(Field flag, int64_t side, int64_t multiple, int64_t most_patches, Listener& listener) {
  const int64_t patches = side / multiple;
  require_option(patches >= 1 && patches <= most_patches,
                 "{} {} is out of this model's range. Give a number from {} to {}", flag, side, multiple,
                 most_patches * multiple);
  if (side % multiple != 0) {
    listener.warn(Message::format("{} {} is not a multiple of {}; using {}", flag, side, multiple, patches * multiple));
  }
  return patches * multiple;
}

int64_t round_frames(int64_t frames, const Geometry& geometry, Listener& listener) {
  constexpr Field flag{"num_frames"};
  const int64_t group = geometry.temporal_scale;
  if (group == 0) {
    require_option(frames == 1, "{} {} cannot be used: this model makes pictures. Leave the flag out", flag, frames);
    return 1;
  }
  const int64_t rounded = (frames - 1) % group == 0 ? frames : (frames / group * group) + 1;
  if (rounded != frames) {
    listener.warn(Message::format("{} {} is not 1 more than a multiple of {}; using {}", flag, frames, group, rounded));
  }
  const int64_t most = ((geometry.most_patches - 1) * group) + 1;
  require_option(rounded <= most, "{} {} is past this model's limit. Give at most {}", flag, rounded, most);
  return rounded;
}

}  // namespace

Model::Model(const ModelFiles& files)
    : name_(files.name()),
      sources_(files.sources()),
      files_(files.files()),
      scheduler_(SchedulerConfig::read(files.config("scheduler"))) {}

WeightSource& Model::open(const ModelFiles& files, const std::string& component) {
  require_input(files.has(component), "{} needs its {}, which is missing. Give --{} FILE, or a --model that has one",
                name_, component, component);
  return *(weights_[component] = files.weights(component));
}

bool Model::has_base_of(const Model& other) const {
  return (base_ ? base_.get() : this) == (other.base_ ? other.base_.get() : &other);
}

bool Model::shares(std::string_view word, const Model& other) const {
  return has_base_of(other) && std::ranges::all_of(weights_, [&](const auto& entry) {
           return entry.first.find(word) == std::string::npos || entry.second == other.weights_.at(entry.first);
         });
}

size_t Model::lora_bytes() const {
  size_t bytes = 0;
  for (const auto& [component, source] : weights_) bytes += source->lora_bytes();
  return bytes;
}

void Model::require_finite(std::string_view prefix) const {
  if (base_) base_->require_finite(prefix);  // After a swap, this model has taken only the weights that changed.
  for (const auto& [component, source] : weights_) {
    if (component.starts_with(prefix)) source->require_finite();
  }
}

SettingsTable Model::decoding_options() const {
  return options().where([](const SettingsTable::Row& row) { return row.stage == Stage::decode; });
}

Settings Model::defaults() const { return defaults(blank_inputs(default_settings()), Arguments({})); }

Settings Model::defaults(const Inputs& inputs, const Arguments& given) const {
  Settings settings = default_settings();
  if (settings.timesteps.empty()) settings.sampler = scheduler_.solver;
  for (const auto& [input, pictures] : inputs) settings.input_counts[input] = is_clip(input) ? 1 : std::ssize(pictures);
  if (const auto rules = image_to_image(); rules && inputs.contains("mask")) {
    settings.strength = rules->inpainting_strength;
  }
  if (given.has("strength")) shared_options().named({"strength"}).read(given, settings);
  if (makes_video() && inputs.contains("video")) {
    const int64_t group = geometry().temporal_scale;
    settings.num_frames = ((std::ssize(inputs.at("video")) - 1) / group * group) + 1;
  }
  adapt_defaults(settings, inputs, given);
  return settings;
}

Settings Model::settings_in(const Json& record, Settings otherwise) const {
  options().read_record(record, otherwise);
  for (const InputSpec& input : inputs()) {
    if (record.contains(input.name)) otherwise.input_counts[input.name] = std::ssize(record[input.name]);
  }
  if (!otherwise.timesteps.empty()) otherwise.num_inference_steps = std::ssize(otherwise.timesteps);
  return otherwise;
}

Settings Model::fit(Settings settings, Listener& listener) const {
  require_valid(settings);
  own_options().require_within_limits(settings);
  const Geometry sizes = geometry();
  const int64_t multiple = sizes.spatial_scale * sizes.patch;
  settings.height = round_side({"height"}, settings.height, multiple, sizes.most_patches, listener);
  settings.width = round_side({"width"}, settings.width, multiple, sizes.most_patches, listener);
  settings.num_frames = round_frames(settings.num_frames, sizes, listener);
  const int64_t tokens = latent_tokens(settings);
  require_option(tokens <= most_tokens,
                 "{} {} {} {} {} {} make {} tokens; the limit is {}. Ask for a smaller or shorter clip", Field{"width"},
                 settings.width, Field{"height"}, settings.height, Field{"num_frames"}, settings.num_frames, tokens,
                 most_tokens);
  if (!settings.flow_shift) settings.flow_shift = default_shift(settings);
  require_option(!schedule(settings).timesteps.empty(), "{} {} leaves none of the {} steps. Raise it, or {}",
                 Field{"strength"}, settings.strength.value_or(1), settings.num_inference_steps,
                 Field{"num_inference_steps"});
  check_settings(settings, listener);
  return settings;
}

void Model::check_settings(Settings& settings, Listener& listener) const {
  if (is_guided(settings) || settings.negative_prompt.empty()) return;
  // Some pipelines count the scale from 0, and so already guide at 1.
  Settings at_one = settings;
  at_one.guidance_scale = 1;
  listener.warn(Message::format("{} has no effect unless {} is above {}", Field{"negative_prompt"},
                                Field{"guidance_scale"}, is_guided(at_one) ? 0 : 1));
}

LatentSpecs Model::latents(const Settings& settings) const {
  return {{geometry().temporal_scale == 0 ? "image" : "video", latent_shape(settings), geometry().patch}};
}

Shape Model::latent_shape(const Settings& settings) const {
  const Geometry sizes = geometry();
  return {1, sizes.channels, ((settings.num_frames - 1) / std::max<int64_t>(sizes.temporal_scale, 1)) + 1,
          settings.height / sizes.spatial_scale, settings.width / sizes.spatial_scale};
}

int64_t Model::latent_tokens(const Settings& settings) const { return latents(settings)[0].grid().count(); }

Settings Model::sized_for(const Shape& shape, Settings settings) const {
  const Geometry sizes = geometry();
  const int64_t undecoded = latents(settings)[0].shape[2] - latent_shape(settings)[2];
  settings.num_frames = ((shape[-3] - undecoded - 1) * sizes.temporal_scale) + 1;
  settings.height = shape[-2] * sizes.spatial_scale;
  settings.width = shape[-1] * sizes.spatial_scale;
  return settings;
}

SchedulerConfig Model::scheduler(const Settings& settings) const {
  SchedulerConfig config = scheduler_;
  config.solver = settings.sampler;
  config.shift = settings.flow_shift.value_or(config.shift);
  return config;
}

double Model::default_shift(const Settings& settings) const {
  return scheduler_.shift_for(latent_tokens(settings), settings.height * settings.width);
}

Schedule Model::schedule(const Settings& settings) const {
  Schedule whole = whole_schedule(settings);
  if (!settings.strength) return whole;
  return whole.at_strength(*settings.strength, image_to_image().value_or(ImageToImage()).rounding);
}

Schedule Model::whole_schedule(const Settings& settings) const {
  return schedule_with(Schedule::Spacing::of_scheduler, settings);
}

Schedule Model::schedule_with(Schedule::Spacing spacing, const Settings& settings) const {
  return settings.timesteps.empty() ? Schedule::of(scheduler(settings), settings.num_inference_steps, spacing)
                                    : Schedule::through(scheduler(settings), settings.timesteps);
}

Guidance Model::guidance(const Settings& settings, float /*timestep*/) const {
  return {static_cast<float>(std::max(settings.guidance_scale, 1.0))};
}

bool Model::is_guided(const Settings& settings) const {
  return std::ranges::any_of(schedule(settings).timesteps,
                             [&](float timestep) { return guidance(settings, timestep).scale != 1; });
}

Tensor Model::to_stored(const Latents& latents) const {
  if (packs_latents()) return nn::patchify(latents.at("image"), this->latents(default_settings())[0].patch);
  return geometry().temporal_scale == 0 ? latents.at("image").select(2, 0) : latents.at("video");
}

Latents Model::from_stored(const Tensor& stored, const LatentSpecs& specs) const {
  const auto& [name, shape, patch, first_tiled_frame] = specs[0];
  return {{name, packs_latents() ? nn::unpatchify(stored, shape, patch) : stored.reshape(shape)}};
}

Tensor Model::to_decoded(const Latents& whole, const Settings& settings) const {
  return whole.at(latents(settings)[0].name);
}

}  // namespace upslope
