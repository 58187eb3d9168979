#include "upslope/pipelines/job.h"

#include <unistd.h>

#include "upslope/core/build_id.h"
#include "upslope/core/error.h"
#include "upslope/core/shape_device.h"
#include "upslope/core/stopwatch.h"
#include "upslope/io/json.h"
#include "upslope/io/safetensors.h"
#include "upslope/parallel/host_values.h"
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

Job::Job(std::shared_ptr<const Model> model, Placement placement, Plan plan, Mesh mesh)
    : model_(std::move(model)), placement_(placement), plan_(std::move(plan)), mesh_(std::move(mesh)) {}

// The replicas take the prompts in turn, and each result goes to all ranks.
void Job::generate(Pipeline& pipeline, const std::function<void(size_t, const Weight&)>& on_latents) const {
  const Settings& settings = plan_.settings;
  const auto replicas = static_cast<size_t>(mesh_.degrees().data);
  const auto own = static_cast<size_t>(mesh_.data_rank());
  const Parked image = plan_.image && own < settings.prompt.size() ? pipeline.encode(*plan_.image, settings) : Parked();
  for (size_t start = 0; start < settings.prompt.size(); start += prompts_in_a_round * replicas) {
    const size_t end = std::min(start + (prompts_in_a_round * replicas), settings.prompt.size());
    std::vector<std::string> texts;
    for (size_t i = start + own; i < end; i += replicas) texts.push_back(settings.prompt[i]);
    if (!texts.empty() && is_guided(*model_, settings)) texts.push_back(settings.negative_prompt);
    const std::vector<Parked> encoded = texts.empty() ? std::vector<Parked>() : pipeline.encode(texts, settings);

    for (size_t first = start; first < end; first += replicas) {
      std::optional<Weight> made;
      if (first + own < end) {
        made = pipeline.denoise(settings.part(first + own, 1),
                                {encoded[(first - start) / replicas], encoded.back(), image});
      }
      if (first + replicas >= end) pipeline.unload_transformer();
      for (size_t i = first; i < std::min(first + replicas, end); ++i) {
        const int maker = static_cast<int>(i - first) * mesh_.degrees().replica();
        if (const auto latents = from_rank(maker, made, mesh_.world(), *placement_.device)) on_latents(i, *latents);
      }
    }
  }
}

Job::Report Job::run(Listener& listener) {
  const Settings& settings = plan_.settings;
  const std::optional<Weight>& saved = plan_.saved_latents;
  const bool decodes = !plan_.outputs_latents;
  const Stopwatch checking;
  std::unique_ptr<Output> output;
  if (mesh_.world().rank() == 0) {
    output = std::make_unique<Output>(plan_.output, settings, made_by(*model_, placement_),
                                      decodes ? std::nullopt : std::optional(stored_shape(*model_, settings)));
  }
  const auto texts = static_cast<int64_t>(std::min(prompts_in_a_round, settings.prompt.size()) + 1);
  const MemoryPlan memory = MemoryPlan::make(
      model_, placement_,
      {&settings, saved ? 0 : texts, plan_.image.has_value(), decodes, plan_.max_device_memory, plan_.ranks_on_device},
      mesh_);
  tell_of(memory, model_->geometry().spatial_scale, listener);
  Pipeline pipeline(model_, placement_, listener, memory, mesh_);
  Report report{.seconds = {checking.seconds()}};

  const auto write = [&](size_t index, const Weight& latents) {
    if (decodes) pipeline.decode(latents, settings, [&](std::span<const float> frame) { output->add(frame); });
    if (!output) return;
    if (!decodes) output->add(latents.upload(*placement_.device, DType::f32).to_host());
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
      if (decodes && memory.keeps_transformer && settings.prompt.size() > 1) pipeline.decoder();
      generate(pipeline, [&](size_t index, const Weight& latents) {
        if (output) unwritten_.push_back(latents);
        write(index, latents);
      });
    }
  } catch (const std::exception&) {
    if (unwritten_.empty()) throw;
    const size_t first = output->committed();
    const fs::path meant_for = output->path_of(first);
    output.reset();  // a full disk needs the room
    save_unwritten(first, meant_for, listener);
    throw;
  }
  sum_up(pipeline, report);
  return report;
}

void Job::sum_up(const Pipeline& pipeline, Report& report) const {
  const Pipeline::Totals& totals = pipeline.totals();
  Device& device = *placement_.device;
  const auto most = [&](size_t own) {
    return static_cast<size_t>(std::ranges::max(from_each(static_cast<double>(own), mesh_.world(), device)));
  };
  for (size_t i = 0; i < stage_names.size(); ++i) report.seconds[i] += totals.seconds[i];
  report.parameter_bytes = most(totals.parameter_bytes);
  report.peak_memory_bytes = most(device.peak_memory());
  for (const double bytes : from_each(totals.step_bytes_sent, mesh_.world(), device)) report.step_bytes_sent += bytes;
  report.passes = totals.passes;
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
