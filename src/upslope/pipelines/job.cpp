#include "upslope/pipelines/job.h"

#include <unistd.h>

#include "upslope/core/build_id.h"
#include "upslope/core/error.h"
#include "upslope/core/shape_device.h"
#include "upslope/core/stopwatch.h"
#include "upslope/io/json.h"
#include "upslope/io/safetensors.h"
#include "upslope/pipelines/output.h"
#include "upslope/pipelines/pipeline.h"

namespace upslope {
namespace {

namespace fs = std::filesystem;

/// Prompts are encoded this many at a time, so that their encodings take bounded memory.
constexpr size_t prompts_in_a_round = 32;

Json made_by(const Model& model, Placement placement) {
  return {{"upslope", UPSLOPE_VERSION}, {"model", model.name()}, {"dtype", format_as(placement.dtype)}};
}

/// Of one prompt's latents, as diffusers returns them.
Shape stored_shape(const Model& model, const Settings& settings) {
  ShapeDevice shapes(false);
  return model.to_stored(Tensor({model.latent_shape(settings), DType::f32}, shapes)).shape();
}

bool is_guided(const Model& model, const Settings& settings) { return model.cfg_scale(settings, 0) != 1; }

std::span<const float> values_of(const Weight& latents) {
  const std::span<const std::byte> bytes = latents.slices()[0].bytes;
  return {reinterpret_cast<const float*>(bytes.data()), bytes.size() / sizeof(float)};
}

void tell_of(const MemoryPlan& plan, int64_t cell, Listener& listener) {
  if (plan.resident_share < 1) {
    listener.note(
        fmt::format("To fit the device, {:.0f}% of the blocks stream from the host", 100 * (1 - plan.resident_share)));
  }
  if (const int64_t tile = std::min(plan.encoder_tile, plan.decoder_tile); tile < INT64_MAX) {
    listener.note(fmt::format(
        "To fit the device, the VAE works in tiles of {} pixels, which changes the result a little", tile * cell));
  }
}

}  // namespace

SavedLatents SavedLatents::read(const fs::path& path, const Model& model, Settings otherwise) {
  const Safetensors file(path);
  SavedLatents saved{.latents = file.weight("latents"), .settings = std::move(otherwise)};
  Settings& settings = saved.settings;
  if (const auto stored = file.metadata().find(settings_key); stored != file.metadata().end()) {
    try {
      parse_json_object(stored->second, "the metadata of " + path.string()).get_to(settings);
    } catch (const Json::exception& error) {
      throw InputError("the metadata of {} is damaged ({}). Generate the latents again", path.string(), error.what());
    }
  }

  const Shape& shape = saved.latents.shape();
  const Geometry geometry = model.geometry();
  if (shape.rank() >= 4) {
    settings.num_frames = ((shape[-3] - 1) * geometry.temporal_scale) + 1;
    settings.height = shape[-2] * geometry.spatial_scale;
    settings.width = shape[-1] * geometry.spatial_scale;
  }
  const auto is_whole = [&](int64_t side) {
    return side > 0 && side <= 8192 && side % (geometry.spatial_scale * geometry.patch) == 0;
  };
  const bool fits = shape.count() > 0 && is_whole(settings.height) && is_whole(settings.width) &&
                    settings.num_frames > 0 && settings.num_frames <= 8192 &&
                    shape.with(0, 1) == stored_shape(model, settings);
  require_input(fits,
                "--from_latents {} holds {}, which are not this model's latents{}. Name the --model that made them",
                path.string(), shape,
                shape.rank() == 3 ? fmt::format(" at --width {} --height {}", settings.width, settings.height) : "");
  require_input(saved.latents.is_finite(), "--from_latents {} holds a NaN or an infinity. Generate the latents again",
                path.string());
  settings.prompt.resize(static_cast<size_t>(shape[0]));
  return saved;
}

Job::Job(std::shared_ptr<const Model> model, Placement placement, Plan plan)
    : model_(std::move(model)), placement_(placement), plan_(std::move(plan)) {}

void Job::generate(Pipeline& pipeline, const std::function<void(size_t, const Weight&)>& on_latents) const {
  const Settings& settings = plan_.settings;
  const Parked image = plan_.image ? pipeline.encode(*plan_.image, settings) : Parked();
  for (size_t first = 0; first < settings.prompt.size(); first += prompts_in_a_round) {
    const size_t count = std::min(prompts_in_a_round, settings.prompt.size() - first);
    std::vector<std::string> texts = settings.part(first, count).prompt;
    if (is_guided(*model_, settings)) texts.push_back(settings.negative_prompt);
    const std::vector<Parked> encoded = pipeline.encode(texts, settings);
    for (size_t i = 0; i < count; ++i) {
      const Weight latents = pipeline.denoise(settings.part(first + i, 1), {encoded[i], encoded.back(), image});
      if (i + 1 == count) pipeline.unload_transformer();
      on_latents(first + i, latents);
    }
  }
}

Job::Report Job::run(Listener& listener) {
  const Settings& settings = plan_.settings;
  const std::optional<Weight>& saved = plan_.saved_latents;
  const Stopwatch checking;
  auto output =
      std::make_unique<Output>(plan_.output, settings, made_by(*model_, placement_),
                               plan_.outputs_latents ? std::optional(stored_shape(*model_, settings)) : std::nullopt);
  const auto texts = static_cast<int64_t>(std::min(prompts_in_a_round, settings.prompt.size()) + 1);
  const MemoryPlan memory = MemoryPlan::make(
      model_, placement_,
      {&settings, saved ? 0 : texts, plan_.image.has_value(), output->wants_frames(), plan_.max_device_memory});
  tell_of(memory, model_->geometry().spatial_scale, listener);
  Pipeline pipeline(model_, placement_, listener, memory);
  Report report{.files = {}, .seconds = {checking.seconds()}};

  const auto write = [&](size_t index, const Weight& latents) {
    if (output->wants_frames()) {
      pipeline.decode(latents, settings, [&](std::span<const float> frame) { output->add(frame); });
    } else {
      output->add(latents.upload(*placement_.device, DType::f32).to_host());
    }
    output->finish_prompt();
    if (output->committed() <= index) return;
    unwritten_.clear();
    report.files.push_back(output->path_of(index));
  };
  try {
    if (saved) {
      for (size_t i = 0; i < settings.prompt.size(); ++i) write(i, saved->rows(static_cast<int64_t>(i), 1));
    } else {
      // Now, or its weights would split the memory that steps reuse.
      if (output->wants_frames() && memory.keeps_transformer && settings.prompt.size() > 1) pipeline.decoder();
      generate(pipeline, [&](size_t index, const Weight& latents) {
        unwritten_.push_back(latents);
        write(index, latents);
      });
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
      Output file(folder / name, settings, made_by(*model_, placement_), unwritten_[0].shape());
      for (const Weight& latents : unwritten_) {
        file.add(values_of(latents));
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
