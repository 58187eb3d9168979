#include "upslope/engine/job.h"

#include <unistd.h>

#include "upslope/core/error.h"
#include "upslope/core/stopwatch.h"
#include "upslope/engine/background_output.h"
#include "upslope/engine/engine.h"
#include "upslope/io/json.h"
#include "upslope/io/safetensors.h"

namespace upslope {
namespace {

namespace fs = std::filesystem;

std::span<const float> values_of(const Weight& latents) {
  const std::span<const std::byte> bytes = latents.slices()[0].bytes;
  return {reinterpret_cast<const float*>(bytes.data()), bytes.size() / sizeof(float)};
}

}  // namespace

SavedLatents SavedLatents::read(const fs::path& path, const Model& model, Settings otherwise) {
  const Safetensors file(path);
  SavedLatents saved{.latents = file.weight("latents"), .settings = std::move(otherwise)};
  Settings& settings = saved.settings;
  if (const auto stored = file.metadata().find(settings_key); stored != file.metadata().end()) {
    try {
      saved.record = parse_json_object(stored->second, "the metadata of " + path.string());
      settings = model.settings_in(saved.record, settings);
    } catch (const Json::exception& error) {
      throw InputError("the metadata of {} is damaged ({}). Generate the latents again", path.string(), error.what());
    }
  }

  const Shape& shape = saved.latents.shape();
  const Geometry geometry = model.geometry();
  if (shape.rank() >= 4) settings = model.sized_for(shape, settings);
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

Job::Report Job::run(Listener& listener, Engine* shared) {
  const Settings& settings = plan_.settings;
  const bool decodes = !plan_.outputs_latents;
  const Stopwatch checking;
  std::unique_ptr<BackgroundOutput> output;
  if (mesh_.world().rank() == 0) {
    output = std::make_unique<BackgroundOutput>(
        plan_, decodes ? std::nullopt : std::optional(stored_shape(*model_, settings)));
  }
  std::optional<Engine> own;
  const Engine::Options alone{.ranks_on_device = plan_.ranks_on_device, .is_for_one_job = true};
  Engine& engine = shared != nullptr ? *shared : own.emplace(placement_, mesh_, alone);
  const double checked = checking.seconds();

  size_t first_unwritten = 0;
  const auto await_files = [&] {
    if (!output) return;
    const size_t committed = output->wait().committed();
    for (; first_unwritten < committed && !unwritten_.empty(); ++first_unwritten) unwritten_.erase(unwritten_.begin());
  };
  // The latents are kept first, since the last prompt's file may have failed while they were denoised.
  const auto keep_latents = [&](const Weight& latents) {
    unwritten_.push_back(latents);
    await_files();
  };
  const auto stop_if_unwritten = [&] {
    output->poll();
    return false;
  };
  try {
    Report report;
    try {
      report = engine.run(model_, plan_, listener,
                          {.on_latents = keep_latents,
                           .on_values = [&](std::span<const float> values) { output->add(values); },
                           .on_prompt_done = [&](size_t /*index*/) { output->finish_prompt(); },
                           .is_cancelled = stop_if_unwritten});
    } catch (const std::exception&) {
      await_files();
      throw;
    }
    await_files();
    report.seconds[static_cast<size_t>(Stage::load)] += checked;
    if (output) report.files = output->wait().files();
    return report;
  } catch (const std::exception&) {
    if (unwritten_.empty()) throw;
    const Output& written = output->wait();
    const size_t first = written.committed();
    fs::path meant_for = written.path_of(first);
    if (const size_t rows = unwritten_.size();
        meant_for == written.path_of(first + 1) && rows < settings.prompt.size()) {
      meant_for =
          free_name(meant_for.parent_path() / fmt::format("{}_first_{}.safetensors", meant_for.stem().string(), rows));
    }
    output.reset();  // On a full disk, the latents need the unfinished file's space.
    save_unwritten(first, meant_for, listener);
    throw;
  }
}

void Job::save_unwritten(size_t first, const fs::path& meant_for, Listener& listener) {
  Plan rest{.settings = plan_.settings.part(first, unwritten_.size()),
            .record = plan_.record_of(first, unwritten_.size()),
            .replaces_files = false};
  const std::string name = fmt::format("{:.40}.{}.latents.safetensors", meant_for.stem().string(), getpid());
  std::error_code no_temporary_folder;
  std::string reason;
  for (const fs::path& folder : {meant_for.parent_path(), fs::path(), fs::temp_directory_path(no_temporary_folder)}) {
    try {
      rest.output = folder / name;
      Output file(rest, unwritten_[0].shape());
      for (const Weight& latents : unwritten_) {
        file.add(values_of(latents));
        file.finish_prompt();
      }
      rescue_ = {file.files()[0], meant_for, first, unwritten_.size()};
      return;
    } catch (const std::exception& error) {
      reason = error.what();
    }
  }
  listener.warn("the latents could not be saved either: " + reason);
}

}  // namespace upslope
