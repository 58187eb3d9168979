#include "train_samples.h"

#include <set>

#include "model_flags.h"
#include "upslope/engine/job.h"
#include "upslope/engine/job_flags.h"
#include "upslope/parallel/host_values.h"
#include "upslope/planning/memory_planner.h"
#include "upslope/train/data/folders.h"
#include "upslope/train/saving.h"

namespace upslope::cli {
namespace {

constexpr std::string_view sample_prefix = "validation_";

/// Returns step-100, or step-100.2 and so on if the folder already has samples of that name.
std::string sample_stem(const std::filesystem::path& folder, int64_t step, Communicator& group, Device& device) {
  const auto stem_of = [&](int count) {
    return fmt::format("step-{}{}", step, count > 1 ? fmt::format(".{}", count) : "");
  };
  std::set<std::string> taken;
  std::error_code missing;
  for (const auto& entry : std::filesystem::directory_iterator(folder, missing)) {
    const std::string stem = entry.path().stem();
    taken.insert(stem.substr(0, stem.find('_')));  // The prompt's number follows the underscore.
  }
  int count = 1;
  while (taken.contains(stem_of(count))) ++count;
  return stem_of(static_cast<int>(all_gather_scalar(count, group, device)[0]));
}

/// Spells the flags of `generate` in a message as `train` takes them.
std::string with_sample_flags(const Message& message) {
  return message.spelled([](const std::string& name) {
    const std::string own = std::string(sample_prefix) + name;
    return "--" + (has_flag(sample_flags(), own) ? own : name);
  });
}

class SampleWarnings final : public Listener {
 public:
  explicit SampleWarnings(Console& console) : console_(&console) {}
  void warn(const Message& message) override { console_->warn(with_sample_flags(message)); }

 private:
  Console* console_;
};

/// Returns the settings at the commonest size among the longest clips.
Settings usual_size(const train::Trainer& trainer) {
  std::map<std::array<int64_t, 3>, int64_t> counts;
  for (const train::ClipInfo& clip : trainer.clips().infos()) {
    const Shape shape = train::DataLoader::used_shape(clip.shape, trainer.config());
    ++counts[{shape[2], shape[3], shape[4]}];
  }
  const auto [frames, height, width] = std::ranges::max_element(counts, {}, [](const auto& size) {
                                         return std::pair(size.first[0], size.second);
                                       })->first;
  return trainer.model().sized_for({frames, height, width}, trainer.model().defaults());
}

std::vector<Arguments::Values> sample_jobs(const Arguments& arguments, const Settings& usual) {
  Arguments::Values all{{"num_frames", {std::to_string(usual.num_frames)}}};
  for (const Flag& flag : sample_flags()) {
    if (arguments.has(flag.name)) all[flag.name.substr(sample_prefix.size())] = arguments.list(flag.name);
  }
  if (!all.contains("image") && !all.contains("height") && !all.contains("width")) {
    all["height"] = {std::to_string(usual.height)};
    all["width"] = {std::to_string(usual.width)};
  }
  const std::vector<std::string> prompts = all["prompt"];
  std::vector<Arguments::Values> jobs(all.contains("image") ? prompts.size() : 1, all);
  for (const char* input : {"image", "mask"}) {
    if (!all.contains(input)) continue;
    const std::vector<std::string>& files = all[input];
    require_input(files.size() == 1 || files.size() == prompts.size(),
                  "--validation_{} has {} files for {} prompts. Give one for all, or one for each", input, files.size(),
                  prompts.size());
    for (size_t i = 0; i < jobs.size(); ++i) jobs[i][input] = {files[i % files.size()]};
  }
  for (size_t i = 0; jobs.size() > 1 && i < jobs.size(); ++i) jobs[i]["prompt"] = {prompts[i]};
  return jobs;
}

}  // namespace

Flags sample_flags() {
  constexpr auto several = Flag::Takes::several;
  return {{"validation_prompt", "TEXT", "Prompts to make samples of during the run", several},
          {"validation_image", "FILE", "The picture that each sample edits or starts from", several},
          {"validation_mask", "FILE", "The mask of each such picture", several},
          {"validation_width", "N",
           "The samples' width; by default that of most clips, or as in `generate` with a picture"},
          {"validation_height", "N", "The samples' height"},
          {"validation_num_frames", "N", "The samples' length; by default that of the longest clips"},
          {"validation_num_inference_steps", "N", "The samples' denoising steps; the model's by default"},
          {"validation_guidance_scale", "NUMBER", "The samples' guidance; the model's by default"}};
}

ValidationSamples::ValidationSamples(const Arguments& arguments, train::Trainer& trainer, Console& console)
    : arguments_(&arguments), trainer_(&trainer) {
  if (!arguments.has("validation_prompt")) return;
  jobs_ = sample_jobs(arguments, usual_size(trainer));
  SampleWarnings warnings(console);
  try {
    for (const Arguments::Values& job : jobs_) read_plan(Arguments(job), trainer.model(), warnings);
  } catch (const OptionError& error) {
    throw InputError("the samples cannot be made: {}", with_sample_flags(error.message()));
  }
}

Arguments::Values ValidationSamples::model_flags_at(int64_t step,
                                                    std::span<const std::filesystem::path> results) const {
  const bool has_lora = trainer_->config().lora_rank > 0;
  const bool includes_given_loras = step > 0 && (trainer_->continues_lora() || !has_lora);
  Arguments::Values flags;
  for (const Flag& flag : model_flags()) {
    if (arguments_->has(flag.name) && !(includes_given_loras && has_flag(lora_flags(), flag.name)))
      flags[flag.name] = arguments_->list(flag.name);
  }
  if (step == 0) return flags;
  if (!has_lora) flags[trainer_->model().transformer_names()[0]] = {results[0]};
  for (size_t i = 0; has_lora && i < results.size(); ++i)
    flags[train::lora_flag(i, results.size())].push_back(results[i]);
  return flags;
}

void ValidationSamples::generate(int64_t step, std::span<const std::filesystem::path> results, const Ranks& ranks,
                                 const Mesh& mesh, Console& console) const {
  Device& device = *ranks.placement.device;
  const std::filesystem::path folder = results[0].parent_path() / train::samples_folder_name;
  if (mesh.world().rank() == 0) train::make_output_folder(folder);
  const std::string stem = sample_stem(folder, step, mesh.world(), device);

  // The job gets all the memory but that of the learned weights and their optimiser.
  trainer_->transformers().unload();
  const size_t free = AvailableMemory::of(device, ranks.ranks_on_device, mesh).free;
  const size_t allowed = std::min(arguments_->bytes("max_device_memory").value_or(SIZE_MAX), free);
  const auto held = static_cast<size_t>(std::ranges::max(
      all_gather_scalar(static_cast<double>(device.pool().statistics().reserved), mesh.world(), device)));

  Listener silent;
  const auto model = open_requested_model(find_model_files(Arguments(model_flags_at(step, results)), console), silent);
  for (size_t i = 0; i < jobs_.size(); ++i) {
    Job::Plan plan = read_plan(Arguments(jobs_[i]), *model, silent);
    plan.output = folder / (stem + (plan.settings.num_frames == 1 ? ".png" : ".mp4"));
    plan.replaces_files = true;
    plan.first_result = i;
    plan.batch_results = jobs_.size();
    plan.max_device_memory = allowed - std::min(allowed, held);
    plan.ranks_on_device = ranks.ranks_on_device;
    const Job::Report report = Job(model, ranks.placement, plan, mesh).run(silent);
    for (const std::filesystem::path& file : report.files) console.say("Wrote " + file.string());
  }
  device.pool().trim();
}

}  // namespace upslope::cli
