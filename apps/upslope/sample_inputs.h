#pragma once

// Made-up inputs, for the commands that time or check a model.

#include <fmt/ranges.h>

#include <algorithm>

#include "upslope/models/registry.h"
#include "upslope/options/arguments.h"
#include "upslope/sampling/noise.h"
#include "upslope/sampling/pipeline.h"

namespace upslope::cli {

/// A prompt of this many tokens, by either of the random models' tokenizers, which take a byte or a word at a time.
inline std::string sample_prompt(size_t tokens) {
  std::string text;
  while (text.size() < tokens) text += "a1r2b3m4l5";
  return text.substr(0, tokens - 1);
}

/// Returns the random models that --model names, or else `usual`. The small ones come first.
inline std::vector<std::string> random_models(const Arguments& arguments, std::vector<std::string> usual) {
  std::vector<std::string> names = arguments.has("model") ? arguments.list("model") : std::move(usual);
  for (const std::string& name : names) {
    require_input(std::ranges::count(random_model_names(), name) > 0, "--model {} is unknown. Give any of {}", name,
                  fmt::join(random_model_names(), ", "));
  }
  std::ranges::sort(names, {}, [](const std::string& name) { return std::pair(!name.starts_with("small"), name); });
  return names;
}

inline bool is_small(const Model& model) { return model.name().starts_with("small"); }

/// Returns settings for one step of one pass at the model's default size. A small model gets a small job, with
/// classifier-free guidance.
inline Settings sample_settings(const Model& model) {
  Settings settings = model.defaults();
  const bool is_video = settings.num_frames > 1;
  if (is_small(model)) {
    return {.prompt = {sample_prompt(11)},
            .height = 32,
            .width = 48,
            .num_frames = is_video ? 5 : 1,
            .num_inference_steps = is_video ? 3 : 1,
            .sampler = settings.sampler,
            .max_sequence_length = 20,
            .strength = settings.strength,
            .input_counts = settings.input_counts};
  }
  settings.prompt = {sample_prompt(128)};
  settings.num_inference_steps = 1;
  settings.guidance_scale = 0;
  return settings;
}

/// Decodes only the first two latent frames of a clip, which already have all of its shapes.
inline void decode_sample(Pipeline& pipeline, const Model& model, Settings settings, Device& device) {
  settings.num_frames = std::min<int64_t>(settings.num_frames, 5);
  const Shape shape = model.latent_shape(settings);
  pipeline.decoder().decode(Tensor::from_host(Noise(0).draw(shape.count()), shape, device), Mesh().world(), {},
                            [](const Tensor& /*frame*/) {});
}

/// The model's blank inputs, with colours in all but a mask.
inline Inputs sample_inputs(const Model& model, const Settings& settings) {
  const Picture colours{2, 2, {200, 30, 30, 30, 200, 30, 30, 30, 200, 250, 250, 250}};
  Inputs inputs = model.blank_inputs(settings);
  for (auto& [name, pictures] : inputs) {
    if (name == "mask") continue;
    std::ranges::fill(pictures, resize(colours, settings.height, settings.width, Resampling::bicubic));
  }
  return inputs;
}

inline Pipeline::Encoded encode_sample(Pipeline& pipeline, const Model& model, const Settings& settings) {
  const Inputs inputs = sample_inputs(model, settings);
  const HostConditioning prompt = pipeline.encode_prompts(settings.prompt, inputs, settings)[0];
  return {prompt, prompt, pipeline.encode_inputs(inputs, settings)};
}

}  // namespace upslope::cli
