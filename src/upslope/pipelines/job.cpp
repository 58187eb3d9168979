#include "upslope/pipelines/job.h"

#include <unistd.h>

#include "upslope/core/build_id.h"
#include "upslope/core/error.h"
#include "upslope/core/stopwatch.h"
#include "upslope/io/json.h"
#include "upslope/io/safetensors.h"
#include "upslope/pipelines/output.h"
#include "upslope/pipelines/wan_pipeline.h"

namespace upslope {
namespace {

namespace fs = std::filesystem;

Json made_by(const WanModel& model, Placement placement) {
  return {{"upslope", UPSLOPE_VERSION}, {"model", model.name}, {"dtype", format_as(placement.dtype)}};
}

/// Each prompt's tokens, and then the negative prompt's if guidance needs them.
std::vector<Tokens> tokenize(const WanModel& model, const Settings& settings, Listener& listener) {
  std::vector<std::string_view> texts(settings.prompt.begin(), settings.prompt.end());
  if (settings.is_guided()) {
    texts.emplace_back(settings.negative_prompt);
  } else if (!settings.negative_prompt.empty()) {
    listener.warn("--negative_prompt has no effect unless --guidance_scale is above 1");
  }
  std::vector<Tokens> tokens;
  tokens.reserve(texts.size());
  for (const std::string_view text : texts)
    tokens.push_back(model.tokenize(text, settings.max_sequence_length, listener));
  return tokens;
}

}  // namespace

SavedLatents SavedLatents::read(const fs::path& path, const WanModel& model) {
  const Safetensors file(path);
  SavedLatents saved{.latents = file.weight("latents"), .settings = model.defaults()};
  if (const auto stored = file.metadata().find(settings_key); stored != file.metadata().end()) {
    try {
      parse_json_object(stored->second, "the metadata of " + path.string()).get_to(saved.settings);
    } catch (const Json::exception& error) {
      throw InputError("the metadata of {} is damaged ({}). Generate the latents again", path.string(), error.what());
    }
  }

  const Shape& shape = saved.latents.shape();
  const Shape& patch = model.transformer.patch;
  const bool fits = shape.rank() == 5 && shape.count() > 0 && shape[1] == model.vae.latent_channels &&
                    shape[3] % patch[1] == 0 && shape[4] % patch[2] == 0;
  require_input(fits, "--from_latents {} holds {}, which are not this model's latents. Name the --model that made them",
                path.string(), shape);
  require_input(saved.latents.is_finite(), "--from_latents {} holds a NaN or an infinity. Generate the latents again",
                path.string());
  saved.settings.prompt.resize(static_cast<size_t>(shape[0]));
  saved.settings.num_frames = ((shape[2] - 1) * model.vae.temporal_scale()) + 1;
  saved.settings.height = shape[3] * model.vae.spatial_scale();
  saved.settings.width = shape[4] * model.vae.spatial_scale();
  return saved;
}

Job::Job(WanModel model, Placement placement, Plan plan)
    : model_(std::move(model)), placement_(placement), plan_(std::move(plan)) {}

Job::Report Job::run(Listener& listener) {
  const Settings& settings = plan_.settings;
  const std::optional<Weight>& saved = plan_.saved_latents;
  const Stopwatch checking;
  auto output =
      std::make_unique<Output>(plan_.output, settings, made_by(model_, placement_),
                               plan_.outputs_latents ? std::optional(model_.latent_shape(settings)) : std::nullopt);
  WanPipeline pipeline(model_, placement_, listener);
  pipeline.rehearse(settings, !saved, output->wants_frames());
  const std::vector<Tokens> tokens = saved ? std::vector<Tokens>() : tokenize(model_, settings, listener);
  Report report{.files = {}, .seconds = {checking.seconds()}};

  const std::vector<Tensor> texts = saved ? std::vector<Tensor>() : pipeline.encode(tokens);
  if (output->wants_frames()) pipeline.decoder();  // now, or its weights would split the memory that steps reuse
  try {
    for (size_t i = 0; i < settings.prompt.size(); ++i) {
      const Tensor latents = saved ? saved->rows(static_cast<int64_t>(i), 1).upload(*placement_.device, DType::f32)
                                   : pipeline.denoise(settings.part(i, 1), texts[i], texts.back());
      if (!saved) unwritten_.push_back(latents.to_host());
      if (i + 1 == settings.prompt.size()) pipeline.unload_transformer();
      if (output->wants_frames()) {
        pipeline.decode(latents, [&](std::span<const float> frame) { output->add(frame); });
      } else {
        output->add(latents.to_host());
      }
      output->finish_prompt();
      if (output->committed() > i) {
        unwritten_.clear();
        report.files.push_back(output->path_of(i));
      }
    }
  } catch (const std::exception&) {
    const size_t first = output->committed();
    const fs::path meant_for = output->path_of(first);
    output.reset();  // a full disk needs the room
    if (!unwritten_.empty()) save_unwritten(first, meant_for, listener);
    throw;
  }
  for (size_t i = 0; i < stage_names.size(); ++i) report.seconds[i] += pipeline.seconds(static_cast<Stage>(i));
  return report;
}

void Job::save_unwritten(size_t first, const fs::path& meant_for, Listener& listener) {
  const Settings settings = plan_.settings.part(first, unwritten_.size());
  const std::string name = fmt::format("{:.40}.{}.latents.safetensors", meant_for.stem().string(), getpid());
  std::error_code no_temporary_folder;
  std::string reason;
  for (const fs::path& folder : {meant_for.parent_path(), fs::path(), fs::temp_directory_path(no_temporary_folder)}) {
    try {
      Output file(folder / name, settings, made_by(model_, placement_), model_.latent_shape(settings));
      for (const std::vector<float>& latents : unwritten_) {
        file.add(latents);
        file.finish_prompt();
      }
      rescue_ = {.latents = folder / name, .output = meant_for};
      return;
    } catch (const std::exception& error) {
      reason = error.what();
    }
  }
  listener.warn("the latents could not be saved either: " + reason);
}

}  // namespace upslope
