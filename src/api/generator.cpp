#include "upslope/generator.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <utility>

#include "upslope/core/platform.h"
#include "upslope/engine/adapted_models.h"
#include "upslope/engine/device_flags.h"
#include "upslope/engine/engine.h"
#include "upslope/engine/input_flags.h"
#include "upslope/engine/job_flags.h"
#include "upslope/engine/job_record.h"
#include "upslope/engine/model_flags.h"
#include "upslope/engine/output.h"
#include "upslope/engine/shortcut_flags.h"
#include "upslope/io/host_threads.h"
#include "upslope/io/json.h"
#include "upslope/nn/patches.h"

namespace upslope {
namespace {

Flags loading_flags() { return model_flags() + device_flags(); }

Flags generating_flags() {
  return input_flags() + setting_flags() + shortcut_flags() +
         Flags{{"output_type"}, {.name = "no_metadata", .takes = Flag::Takes::nothing}};
}

[[noreturn]] void refuse_flag(const std::string& name) {
  require_input(!has_flag(loading_flags(), name), "--{} belongs to loading the model. Give it there", name);
  require_input(!has_flag(generating_flags(), name), "--{} belongs to a job, not to loading the model. Give it there",
                name);
  throw InputError("--{} is no setting of the library's. Leave it out", name);
}

Arguments arguments_from(const Generator::Flags& given, const Flags& known) {
  Arguments::Values values;
  for (const auto& [name, value] : given) {
    const auto flag = std::ranges::find(known, name, &Flag::name);
    if (flag == known.end()) refuse_flag(name);
    require_input(flag->takes == Flag::Takes::several || given.count(name) == 1, "--{} takes one value", name);
    if (flag->takes == Flag::Takes::nothing && value != "true") {
      require_input(value == "false", "--{} '{}' cannot be used. Give true or false", name, value);
      continue;
    }
    values[name].push_back(value);
  }
  return Arguments(std::move(values));
}

Inputs inputs_from(const Generator::Images& images) {
  const auto is_side = [](int64_t side) { return side > 0 && side <= 1 << 20; };
  Inputs inputs;
  for (const auto& [name, image] : images) {
    const auto& [height, width, pixels] = image;
    const int64_t bytes = std::ssize(pixels);
    require_input(is_side(height) && is_side(width) && (bytes == height * width * 3 || bytes == height * width * 4),
                  "--{} is {}x{} with {} bytes. Give 3 for each pixel, or 4 with alpha", name, width, height, bytes);
    inputs[name].push_back(bytes == height * width * 4 ? from_rgba(height, width, pixels.data())
                                                       : Picture{height, width, {pixels.begin(), pixels.end()}});
  }
  return inputs;
}

/// Returns each prompt's row of `latents`, in the layout in which the model stores them. A picture's latents may also
/// be [channels, height, width], or have each patch folded into the channels, as some pipelines draw their noise.
std::function<Tensor(size_t)> rows_of(const Generator::Latents& latents, const Model& model, const Settings& settings,
                                      Device& device) {
  const Shape stored = stored_shape(model, settings);
  const Shape all = stored.with(0, std::ssize(settings.prompt));
  const LatentSpec spec = model.latents(settings)[0];
  const Segment segment = spec.segment();
  const auto has_patches_of = [&](int64_t side) {
    return spec.shape[2] == 1 && spec.shape.count() == stored.count() &&
           latents.shape ==
               std::vector{all[0], spec.shape[1] * side * side, spec.shape[3] / side, spec.shape[4] / side};
  };
  const bool is_stored = std::ranges::equal(latents.shape, all);
  const bool is_unpacked = has_patches_of(1);
  require_input((is_stored || is_unpacked || has_patches_of(spec.patch)) && std::ssize(latents.values) == all.count(),
                "latents are [{}], but this job's are {}. Give the size and the prompts that they were made for",
                fmt::join(latents.shape, ", "), all);
  require_input(std::ranges::all_of(latents.values, [](float value) { return std::isfinite(value); }),
                "latents hold a NaN or an infinity. Make them again");
  return [=, values = latents.values, &model, &device](size_t prompt) {
    const auto count = static_cast<size_t>(stored.count());
    const auto row = [&](const Shape& shape) {
      return Tensor::from_host(values.subspan(prompt * count, count), shape, device);
    };
    if (is_stored) return row(stored);
    if (is_unpacked) return model.to_stored({{spec.name, row(spec.shape)}});
    const Tensor patches = row({1, segment.patch_dim, segment.tokens}).transpose(1, 2);
    return model.to_stored({{spec.name, nn::unpatchify(patches, spec.shape, spec.patch)}});
  };
}

/// Plans a job that has a strength, and latents in place of its clip, as diffusers' pipeline for clips takes them.
JobPlan plan_without_clip(Generator::Flags flags, const Model& model, const Generator::Latents& latents, Inputs inputs,
                          Listener& listener) {
  const Arguments given = arguments_from(flags, generating_flags());
  flags.erase("strength");
  if (!given.has("num_frames") && latents.shape.size() == 5) {
    flags.emplace("num_frames", std::to_string(((latents.shape[2] - 1) * model.geometry().temporal_scale) + 1));
  }
  JobPlan plan = read_plan(arguments_from(flags, generating_flags()), model, listener, std::move(inputs));
  model.options().named({"strength"}).read(given, plan.settings);
  Listener nobody;
  plan.settings = model.fit(plan.settings, nobody);
  return plan;
}

/// Rethrows an InputError as std::invalid_argument, since the library's own error types are not public.
template <class Work>
auto with_standard_errors(const Work& work) {
  try {
    return work();
  } catch (const InputError& error) {
    throw std::invalid_argument(error.what());
  }
}

/// Holds a model for one call, and refuses a second at the same time.
class Turn {
 public:
  explicit Turn(std::atomic<bool>& is_busy) : is_busy_(&is_busy) {
    require<Error>(!is_busy.exchange(true), "this model is busy with another job. Wait for that to end");
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() { *is_busy_ = false; }

 private:
  std::atomic<bool>* is_busy_;
};

struct Relay final : Listener {
  explicit Relay(Generator::Callbacks given) : callbacks(std::move(given)) {}

  void progress(Stage stage, double done, int64_t total) override {
    if (callbacks.progress) callbacks.progress(stage_names[static_cast<size_t>(stage)], done, total);
  }
  void steps_done(int64_t count) override {
    is_stepping = true;
    if (callbacks.step && count > 0) callbacks.step(count - 1, timesteps[count - 1]);
  }
  void warn(const Message& message) override {
    if (callbacks.warning) callbacks.warning(message.text());
  }

  Generator::Callbacks callbacks;
  std::vector<float> timesteps;
  bool is_stepping = false;  // The current prompt has taken its first draws, so any more are its sampler's.
};

/// Sends each draw to its callback. Given latents take the place of the noise, and of a start that is only noised.
auto draws_to(Relay& relay, const Model& model, const JobPlan& plan, bool has_latents) {
  const auto rules = model.image_to_image();
  const bool has_start = plan.settings.strength && plan.inputs.contains(model.start_input());
  const int64_t first_noise = has_start && rules && rules->samples_posterior ? 1 : 0;
  const int64_t end_of_noise = first_noise + std::ssize(model.latents(plan.settings));
  const bool blends_start = rules && plan.inputs.contains("mask") && rules->mask != ImageToImage::Mask::condition;
  return [=, &relay](int64_t prompt, int64_t draw, std::span<float> values) {
    if (draw == 0) relay.is_stepping = false;
    const bool is_start = draw < first_noise;
    if (has_latents && draw < end_of_noise && !(is_start && blends_start)) return;
    const bool is_of_vae = is_start || (draw >= end_of_noise && !relay.is_stepping);
    const auto& callback = is_of_vae && relay.callbacks.vae_noise ? relay.callbacks.vae_noise : relay.callbacks.noise;
    if (callback) callback(prompt, draw, values);
  };
}

}  // namespace

struct Generator::Result::Contents {
  JobPlan plan;
  std::optional<Shape> latent_row;
  std::vector<int64_t> shape{};
  HostBuffer<float> values{};
};

Generator::Result::Result(std::shared_ptr<Contents> contents) : contents_(std::move(contents)) {}

const std::vector<int64_t>& Generator::Result::shape() const { return contents_->shape; }

std::span<float> Generator::Result::values() const { return contents_->values.span(); }

std::string Generator::Result::settings() const { return contents_->plan.record.dump(); }

std::vector<std::filesystem::path> Generator::Result::save(const std::filesystem::path& path) const {
  return save(path, std::nullopt);
}

std::vector<std::filesystem::path> Generator::Result::save(const std::filesystem::path& path,
                                                           std::optional<int> quality) const {
  const Contents& made = *contents_;
  JobPlan plan = made.plan;
  plan.output = path;
  plan.replaces_files = true;
  plan.quality = quality;
  Output output = with_standard_errors([&] {
    if (quality) require_between("output_quality", *quality, 0, 100);
    return Output(plan, made.latent_row);
  });
  const size_t prompts = plan.settings.prompt.size();
  const size_t pieces = made.latent_row ? 1 : static_cast<size_t>(plan.settings.num_frames);
  const size_t piece = values().size() / prompts / pieces;
  for (size_t prompt = 0; prompt < prompts; ++prompt) {
    for (size_t i = 0; i < pieces; ++i) output.add(values().subspan(((prompt * pieces) + i) * piece, piece));
    output.finish_prompt();
  }
  return output.files();
}

struct Generator::Loaded {
  Loaded(const Arguments& arguments, Relay& relay)
      : placement(read_placement(arguments)), max_device_memory(arguments.bytes("max_device_memory")) {
    const auto downloaded = [&](std::string_view /*file*/, uint64_t done, uint64_t total) {
      const auto& progress = relay.callbacks.progress;
      if (progress) progress("download", static_cast<double>(done), static_cast<int64_t>(total));
    };
    ModelRequest request = read_model_request(arguments, downloaded, relay);
    const std::vector<ModelRequest::Lora> loras = std::exchange(request.loras, {});
    models = std::make_unique<AdaptedModels>(request, arguments, relay);
    set_loras(loras, relay);
    engine = std::make_unique<Engine>(placement, Mesh(), Engine::Options());
    engine->load(model, max_device_memory, relay);
  }
  Loaded(const Loaded&) = delete;
  Loaded& operator=(const Loaded&) = delete;
  ~Loaded() {
    engine.reset();
    placement.device->pool().trim();
  }

  void set_loras(const std::vector<ModelRequest::Lora>& loras, Relay& relay) {
    std::vector<AdaptedModels::Lora> opened;
    opened.reserve(loras.size());
    for (const ModelRequest::Lora& lora : loras) opened.push_back(models->open(lora));
    AdaptedModels::Adapted adapted = models->with(opened, relay);
    model = std::move(adapted.model);
    record = std::move(adapted.record);
  }

  std::shared_ptr<Result::Contents> generate(const Flags& flags, Relay& relay, const Images& images,
                                             const Latents* latents) const {
    const Arguments arguments = arguments_from(flags, generating_flags());
    const bool replaces_clip = latents != nullptr && arguments.has("strength") && model->makes_video() &&
                               model->image_to_image() && !arguments.has("video") && !images.contains("video");
    JobPlan plan = replaces_clip ? plan_without_clip(flags, *model, *latents, inputs_from(images), relay)
                                 : read_plan(arguments, *model, relay, inputs_from(images));
    plan.max_device_memory = max_device_memory;
    const Settings& settings = plan.settings = with_shortcuts(arguments, *model, plan.settings, placement, {}, relay);
    plan.record = job_record(record, *model, plan, placement.dtype);
    const bool has_own_noise = relay.callbacks.noise || relay.callbacks.vae_noise;
    if (latents != nullptr || (has_own_noise && !arguments.has("seed"))) plan.record.erase("seed");
    relay.timesteps = model->schedule(settings).timesteps;
    engine->dry_run(model, plan);

    const Shape row = plan.outputs_latents
                          ? stored_shape(*model, settings)
                          : Shape{1, settings.num_frames, settings.height, settings.width, model->vae().channels()};
    const Shape shape = row.with(0, std::ssize(settings.prompt));
    auto made = std::make_shared<Result::Contents>(
        Result::Contents{plan, plan.outputs_latents ? std::optional(row) : std::nullopt});
    made->shape.assign(shape.begin(), shape.end());
    made->values = HostBuffer<float>(static_cast<size_t>(shape.count()));
    std::span<float> rest = made->values.span();
    const auto keep = [&](std::span<const float> values) {
      parallel_copy(values, rest);
      rest = rest.subspan(values.size());
    };
    Engine::Hooks hooks{.on_values = keep, .on_noise = draws_to(relay, *model, plan, latents != nullptr)};
    if (latents != nullptr) hooks.first_latents = rows_of(*latents, *model, settings, *placement.device);
    engine->run(model, plan, relay, hooks);
    return made;
  }

  Placement placement;
  std::optional<size_t> max_device_memory;
  std::unique_ptr<AdaptedModels> models;
  std::shared_ptr<const Model> model;
  Json record;  // This is the model's part of each job's record.
  std::unique_ptr<Engine> engine;
  std::atomic<bool> is_busy = false;
};

Generator::Generator(const Flags& flags) : Generator(flags, Callbacks()) {}

Generator::Generator(const Flags& flags, const Callbacks& callbacks) {
  Relay relay(callbacks);
  loaded_ =
      with_standard_errors([&] { return std::make_unique<Loaded>(arguments_from(flags, loading_flags()), relay); });
}

Generator::Generator(Generator&& other) noexcept = default;
Generator& Generator::operator=(Generator&& other) noexcept = default;
Generator::~Generator() = default;

Generator::Result Generator::generate(const Flags& flags) { return generate(flags, Callbacks()); }

Generator::Result Generator::generate(const Flags& flags, const Callbacks& callbacks, const Image* image) {
  return generate(flags, image == nullptr ? Images() : Images{{"image", *image}}, callbacks);
}

Generator::Result Generator::generate(const Flags& flags, const Images& images, const Callbacks& callbacks,
                                      const Latents* latents) {
  const Turn turn(loaded_->is_busy);
  Relay relay(callbacks);
  return Result(with_standard_errors([&] { return loaded_->generate(flags, relay, images, latents); }));
}

std::vector<std::string> Generator::set_loras(const Flags& flags) { return set_loras(flags, Callbacks()); }

std::vector<std::string> Generator::set_loras(const Flags& flags, const Callbacks& callbacks) {
  const Turn turn(loaded_->is_busy);
  Relay relay(callbacks);
  with_standard_errors([&] { loaded_->set_loras(read_loras(arguments_from(flags, lora_flags())), relay); });
  const Model& model = *loaded_->model;
  std::vector<std::string> changed = replaceable_components;
  std::erase_if(changed, [&](const std::string& name) {
    return !model.has(name) || &model.weights(name) == &loaded_->models->base().model->weights(name);
  });
  return changed;
}

std::string Generator::device() const { return loaded_->placement.device->name(); }

void Generator::shut_down() { shut_down_platforms(); }

}  // namespace upslope
