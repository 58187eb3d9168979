#include "upslope/engine/conditioning_cache.h"

#include <algorithm>

#include "upslope/core/dispatch.h"
#include "upslope/core/shape_device.h"
#include "upslope/engine/job_record.h"
#include "upslope/io/digest.h"
#include "upslope/models/model_inputs.h"
#include "upslope/sampling/pipeline.h"

namespace upslope {
namespace {

/// Returns a name for the weights of a model's encoders, which include its VAE's. Models that differ only in their
/// transformers' LoRAs have the same.
std::string encoders_identity(const Model& model) {
  const std::vector<std::string> transformers = model.transformer_names();
  const bool has_lora = std::ranges::any_of(model.components(), [&](const auto& component) {
    return std::ranges::count(transformers, component.first) == 0 && component.second->lora_bytes() > 0;
  });
  std::string identity = model.name();
  for (const ModelSource& source : model.sources()) {
    if (has_lora || !source.flag.starts_with("lora"))
      identity += fmt::format("\n{} {} {} {}", source.flag, source.strength, source.digest, source.path.string());
  }
  // Paths may differ from machine to machine, but a key must cost the same on every rank, or their caches would differ.
  return digest_of_text(identity);
}

/// Returns the settings without those that only denoising and decoding read. An encoder asks only if there is a
/// strength.
Settings for_encoders(Settings settings) {
  settings.fps = settings.num_inference_steps = 0;
  settings.guidance_scale = 0;
  settings.flow_shift.reset();
  settings.sampler = {};
  settings.timesteps.clear();
  settings.shortcuts = {};
  if (settings.strength) settings.strength = 1;
  return settings;
}

/// Returns a key made of the encoders' weights, these settings and these pictures.
std::string cache_key(const Model& model, Json settings, const Inputs& inputs) {
  for (const char* name : {"prompt", "negative_prompt", "seed"}) settings.erase(name);
  for (const auto& [name, pictures] : inputs) settings[name] = {digests_of(pictures), sizes_of(pictures)};
  return encoders_identity(model) + '\0' + settings.dump() + '\0';
}

void report_hit(Listener& listener) {
  listener.progress(Stage::encode, 0, 1);  // A listener hears of every stage, however short.
  listener.progress(Stage::encode, 1, 1);
}

/// The encoders do not say which of several prompts a warning is about, so a dry run of one prompt finds its own.
std::vector<Message> warnings_of(const std::string& prompt, const ConditioningCache::Request& request) {
  const auto [device, dtype] = request.pipeline->placement();
  ShapeDevice shapes(device->traits());
  Listener nobody;
  Pipeline alone(request.model, {&shapes, dtype}, nobody, {.is_dry_run = true});
  alone.encode_prompts({&prompt, 1}, request.plan->inputs, request.plan->settings);
  return alone.encoder_warnings();
}

}  // namespace

// An observer, such as the profiler, must see the encoders' ops.
bool ConditioningCache::is_used() const { return is_used_ && !Observer::any(); }

void ConditioningCache::add(const std::string& key, const Entry& entry) {
  size_t bytes = 2 * key.size();
  for (const auto& [name, x] : entry.encoded) bytes += x.slices()[0].bytes.size();
  entries_.add(key, entry, bytes);
}

std::vector<HostConditioning> ConditioningCache::encode_prompts(std::span<const std::string> prompts,
                                                                const Request& request) {
  const auto& [model, plan, pipeline] = request;
  if (!is_used()) return pipeline->encode_prompts(prompts, plan->inputs, plan->settings);
  const auto is_read = [](const SettingsTable::Row& row) { return row.stage == Stage::encode; };
  const std::string key = "prompt " + cache_key(*model, model->options().where(is_read).record(plan->settings),
                                                model->prompt_inputs(plan->inputs));
  std::map<std::string, HostConditioning> known;
  std::vector<std::string> missing;
  for (const std::string& prompt : prompts) {
    if (!known.try_emplace(prompt).second) continue;
    const std::optional<Entry> entry = entries_.find(key + prompt);
    if (!entry) {
      missing.push_back(prompt);
      continue;
    }
    known[prompt] = entry->encoded;
    for (const Message& warning : entry->warnings) pipeline->listener().warn(warning);
  }
  if (missing.empty()) {
    report_hit(pipeline->listener());
  } else {
    const std::vector<HostConditioning> encoded = pipeline->encode_prompts(missing, plan->inputs, plan->settings);
    const std::vector<Message>& warnings = pipeline->encoder_warnings();
    for (size_t i = 0; i < missing.size(); ++i) {
      known[missing[i]] = encoded[i];
      const bool are_own = missing.size() == 1 || warnings.empty();
      add(key + missing[i], {encoded[i], are_own ? warnings : warnings_of(missing[i], request)});
    }
  }
  std::vector<HostConditioning> all;
  for (const std::string& prompt : prompts) all.push_back(known.at(prompt));
  return all;
}

HostConditioning ConditioningCache::encode_inputs(const Request& request) {
  const auto& [model, plan, pipeline] = request;
  if (!is_used() || !encodes_inputs(*model, plan->inputs)) return pipeline->encode_inputs(plan->inputs, plan->settings);
  // The count of strips can change the last bits.
  const std::string key = fmt::format("inputs {} {}", pipeline->plan().encoder_strips,
                                      cache_key(*model, for_encoders(plan->settings), plan->inputs));
  if (const std::optional<Entry> entry = entries_.find(key)) {
    for (const Message& warning : entry->warnings) pipeline->listener().warn(warning);
    report_hit(pipeline->listener());
    return entry->encoded;
  }
  HostConditioning encoded = pipeline->encode_inputs(plan->inputs, plan->settings);
  add(key, {encoded, pipeline->encoder_warnings()});
  return encoded;
}

}  // namespace upslope
