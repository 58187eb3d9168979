#include "upslope/standalone/stored_transformer.h"

#include <algorithm>
#include <cmath>

#include "upslope/core/error.h"
#include "upslope/io/checkpoint.h"
#include "upslope/io/layouts/layout.h"
#include "upslope/io/layouts/single_file.h"
#include "upslope/io/lora/lora_target.h"
#include "upslope/io/mapped_file.h"
#include "upslope/models/registry.h"

namespace upslope {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void lacks(std::string_view part) { throw ArgumentError("a transformer on its own has no {}", part); }

class TransformerFiles final : public ModelFiles {
 public:
  explicit TransformerFiles(const StoredTransformer& stored) : stored_(&stored) {}

  std::string name() const override { return stored_->family->name; }
  Config index() const override { return {Json::object(), name()}; }
  bool has(const std::string& component) const override { return component == "transformer"; }
  Config config(const std::string& component) const override {
    if (has(component)) return stored_->component.config;
    return {Json{{"_class_name", "FlowMatchEulerDiscreteScheduler"}}, name()};  // Every Model reads a scheduler.
  }
  std::shared_ptr<WeightSource> weights(const std::string& /*component*/) const override {
    return std::make_shared<Checkpoint>(stored_->component.weights, stored_->component.config.origin());
  }
  Tokenizer tokenizer(const std::string& /*component*/) const override { lacks("tokenizer"); }

 private:
  const StoredTransformer* stored_;
};

class TransformerAsModel final : public Model {
 public:
  TransformerAsModel(const ModelFiles& files, TransformerSpec spec) : Model(files), spec_(std::move(spec)) {
    open(files, "transformer");
  }

  Geometry geometry() const override {
    return {.channels = spec_.in_channels,
            .spatial_scale = 1,
            .temporal_scale = spec_.makes_video ? 1 : 0,
            .patch = spec_.patch,
            .most_patches = spec_.most_patches,
            .heads = spec_.heads,
            .head_dim = spec_.head_dim};
  }
  // Frames that are given clean have a timestep of their own, so their tokens stay together.
  LatentSpecs latents(const Settings& settings) const override {
    LatentSpecs specs = Model::latents(settings);
    if (settings.shortcuts.attention_share < 1) specs[0].first_tiled_frame = settings.family.value("clean_frames", 0);
    return specs;
  }
  bool overflows_fp16() const override { return spec_.overflows_fp16; }
  int64_t depth(size_t /*transformer*/) const override { return spec_.depth; }
  std::unique_ptr<TransformerModel> load(size_t /*transformer*/, const nn::Parameters& parameters,
                                         nn::BlockOffloader& offloader) const override {
    return spec_.load(parameters, offloader);
  }

  int64_t prompt_layers() const override { return 0; }
  std::vector<Conditioning> encode_prompts(std::span<const std::string> /*prompts*/, const Inputs& /*inputs*/,
                                           const Settings& /*settings*/,
                                           const EncodeContext& /*context*/) const override {
    lacks("text encoder");
  }
  const Vae& vae() const override { lacks("VAE"); }

 private:
  Settings default_settings() const override { return {}; }
  Schedule whole_schedule(const Settings& settings) const override {
    return Schedule::through(scheduler(), settings.timesteps);
  }

  TransformerSpec spec_;
};

const Family* family_that_runs(size_t index) {
  const Family& family = families()[index];
  require_input(family.transformer_spec != nullptr, "the transformer of {} cannot run on its own", family.name);
  return &family;
}

StoredTransformer from_single_file(const fs::path& file, const KnownFamilies& known) {
  const Variant variant = SingleFile({.folder = file}, known).variant;
  const Config index(variant.index, file);
  const ComponentSpec spec = find_spec(known, index, "transformer").value_or(ComponentSpec());
  Component component = open_other_component({}, spec, file, known);
  Json keys = component.config.json();
  if (variant.guess) keys.update(variant.transformer);
  component.config = {keys, component.config.origin()};
  return {family_that_runs(find_family(known, index)), std::move(component)};
}

}  // namespace

StoredTransformer StoredTransformer::of(const Config& config, const StoredTensors& tensors) {
  const std::string name = config.text("_class_name", "");
  for (size_t i = 0; i < families().size(); ++i) {
    for (const ComponentSpec& spec : families()[i].checkpoints.components) {
      const Architecture* architecture = spec.architecture;
      if (spec.name != "transformer" || architecture == nullptr) continue;
      if (std::ranges::count(architecture->class_names, name) == 0) continue;
      require_supported(architecture, tensors, config.origin());
      return {family_that_runs(i), {architecture, in_diffusers_names(tensors, architecture), config}};
    }
  }
  throw InputError("Upslope has no transformer of the class {}. It runs those of {}", quote(name), family_names());
}

StoredTransformer StoredTransformer::open(const fs::path& model, const std::string& component, const fs::path& file) {
  const KnownFamilies known = known_families();
  require_input(lexists(model), "{} does not exist. Name a transformer's file, or a model's folder", model.string());
  if (!fs::is_directory(model)) return from_single_file(file.empty() ? model : file, known);

  const Config index = upslope::open_model_files({.folder = model}, known)->index();
  const Family* family = family_that_runs(find_family(known, index));
  const std::optional<ComponentSpec> spec = find_spec(known, index, component);
  if (!spec || !component.starts_with("transformer")) {
    throw InputError("{} has no transformer called {}", model.string(), quote(component));
  }
  if (!file.empty()) return {family, open_other_component(model, *spec, file, known)};
  const std::optional<OriginalRepository>& original = family->checkpoints.original;
  if (!original || lexists(model / "model_index.json")) return {family, open_own_component(model, *spec)};
  return {family, open_other_component(model, *spec, original->components(model)[component], known)};
}

void StoredTransformer::add_lora(std::span<const LoraUpdate> updates, float strength) {
  require_input(std::isfinite(strength), "a LoRA's strength is {}. Give a number, such as 1", strength);
  LoraTarget target(component);
  for (const LoraUpdate& update : updates) {
    const std::string fault = target.add(update, strength);
    require_input(fault.empty(), "a LoRA's {} {}. Use a LoRA made for this model and size", quote(update.layer), fault);
  }
}

std::shared_ptr<const Model> StoredTransformer::as_model(std::shared_ptr<const Model> base) const {
  const auto model = std::make_shared<TransformerAsModel>(TransformerFiles(*this), spec());
  model->set_base(std::move(base));
  return model;
}

}  // namespace upslope
