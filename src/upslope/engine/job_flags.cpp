#include "upslope/engine/job_flags.h"

#include <algorithm>

#include "upslope/engine/input_flags.h"
#include "upslope/engine/job.h"
#include "upslope/engine/job_record.h"
#include "upslope/engine/shortcut_flags.h"
#include "upslope/io/output_folders.h"
#include "upslope/io/text/prompt.h"
#include "upslope/models/registry.h"

namespace upslope {
namespace {

bool is_no_shortcut(const SettingsTable::Row& row) { return row.group != groups::shortcuts; }

void refuse_other_families_options(const Arguments& arguments, const Model& model) {
  const SettingsTable own = model.options();
  const SettingsTable all = all_options();
  for (const SettingsTable::Row& row : all.rows()) {
    if (!arguments.has(row.name) || own.has(row.name)) continue;
    const Field flag{row.name};
    const std::string owners = families_with_option(row.name);
    require_option(row.counterpart.empty(), "{} is for {}. For this model, give {}", flag, owners,
                   Field{row.counterpart});
    throw OptionError(Message::format("{} is for {}. For this model, leave it out", flag, owners));
  }
}

/// A request for fixed timesteps overrides the model's default number of steps, and the reverse.
void settle_timesteps(const Arguments& arguments, Settings& settings) {
  if (arguments.has("timesteps")) {
    if (!arguments.has("num_inference_steps")) settings.num_inference_steps = std::ssize(settings.timesteps);
    if (!arguments.has("sampler") && settings.sampler == Solver::unipc) settings.sampler = Solver::euler;
  } else if (settings.num_inference_steps != std::ssize(settings.timesteps)) {
    settings.timesteps.clear();
  }
  require_option(
      settings.timesteps.empty() || !arguments.has("flow_shift"),
      "{} cannot be used with fixed {}, which are taken as they are. Leave it out, or give {} in their place",
      Field{"flow_shift"}, Field{"timesteps"}, Field{"num_inference_steps"});
}

void settle_size(const Arguments& arguments, const Model& model, Listener& listener, JobPlan& plan) {
  Settings& settings = plan.settings;
  const auto given = [&](const char* flag, int64_t side) {
    return arguments.has(flag) ? std::optional(side) : std::nullopt;
  };
  const GivenSize asked{given("height", settings.height), given("width", settings.width)};
  const ImageSize size = model.size_for(asked, plan.inputs, settings);
  if (asked.or_else(size) != size) {
    listener.warn(Message::format("this model adjusts {} and {} by a rule of its own; using {}x{}", Field{"width"},
                                  Field{"height"}, size.width, size.height));
  }
  settings.height = size.height;
  settings.width = size.width;
}

bool is_distorted(const Picture& picture, ImageSize size) {
  const double stretch =
      static_cast<double>(size.width * picture.height) / static_cast<double>(size.height * picture.width);
  return std::max(stretch, 1 / stretch) >= 1.1;
}

/// `usual` is the size that the job would have if it gave none.
void warn_of_stretching(const JobPlan& plan, const Model& model, ImageSize usual, Listener& listener) {
  const Settings& settings = plan.settings;
  for (const InputSpec& input : model.inputs()) {
    const bool is_start = settings.strength && input.name == model.start_input();
    if (!plan.inputs.contains(input.name) || !(input.is_frame || is_start)) continue;
    const Picture& picture = plan.inputs.at(input.name)[0];
    if (!is_distorted(picture, {settings.height, settings.width})) continue;
    const bool needs_size = is_distorted(picture, usual);
    listener.warn(Message::format("{} is {}x{}, and is stretched to {}x{}. {} {} {} {} {}", Field{input.name},
                                  picture.width, picture.height, settings.width, settings.height,
                                  needs_size ? "Give a" : "Without", Field{"width"}, needs_size ? "and a" : "or",
                                  Field{"height"}, needs_size ? "of its shape" : "it keeps its shape"));
  }
}

void check_start_clip(const Arguments& arguments, const JobPlan& plan, Listener& listener) {
  if (!plan.settings.strength || !plan.inputs.contains("video")) return;
  const int64_t frames = std::ssize(plan.inputs.at("video"));
  const int64_t used = plan.settings.num_frames;
  require_option(used <= frames, "{} has {} frames, but {} is {}. Leave that flag out, or give a longer clip",
                 Field{"video"}, frames, Field{"num_frames"}, used);
  if (used < frames && !arguments.has("num_frames")) {
    listener.warn(Message::format("{} has {} frames, which this model cannot make; using the first {}", Field{"video"},
                                  frames, used));
  }
}

/// Each copy of a prompt gets the next seed, as any further prompt does.
void repeat_prompts(const Arguments& arguments, Settings& settings) {
  constexpr int64_t most_results = 4096;
  const int64_t copies = arguments.whole("num_images_per_prompt", 1, 1, most_results);
  const int64_t results = copies * std::ssize(settings.prompt);
  require_option(copies == 1 || results <= most_results, "{} {} makes {} results; the limit is {}. Split the job",
                 Field{"num_images_per_prompt"}, copies, results, most_results);
  for (const std::string& prompt : std::exchange(settings.prompt, {}))
    settings.prompt.insert(settings.prompt.end(), static_cast<size_t>(copies), prompt);
}

void settle_output(const Arguments& arguments, JobPlan& plan) {
  // xDiT calls decoded frames "pil".
  plan.outputs_latents = arguments.choice("output_type", {"video", "latent", "pil"}) == "latent";
  plan.output = arguments.text("output", "");
  plan.replaces_files = arguments.has("output") && !names_a_folder(plan.output);
  if (!plan.replaces_files) {
    const char* ending = plan.settings.num_frames == 1 ? "png" : "mp4";
    plan.output /= fmt::format("output.{}", plan.outputs_latents ? "safetensors" : ending);
  }
  if (arguments.has("output_quality")) plan.quality = static_cast<int>(arguments.whole("output_quality", 0, 0, 100));
  plan.has_metadata = !arguments.has("no_metadata");
}

JobPlan read_new_plan(const Arguments& arguments, const Model& model, Listener& listener, Inputs pictures) {
  JobPlan plan{.inputs = std::move(pictures)};
  read_inputs(arguments, model, listener, plan);
  Settings& settings = plan.settings = model.defaults(plan.inputs, arguments);
  require_usable_strength(plan, model);
  const ImageSize usual_size = model.size_for({}, plan.inputs, settings);
  model.options().where(is_no_shortcut).read(arguments, settings);
  for (const std::string& file : arguments.list("prompt_file")) {
    for (std::string& prompt : read_prompt_file(file)) settings.prompt.push_back(std::move(prompt));
  }
  repeat_prompts(arguments, settings);
  settle_timesteps(arguments, settings);
  settle_size(arguments, model, listener, plan);
  settings = model.fit(settings, listener);
  check_start_clip(arguments, plan, listener);
  warn_of_stretching(plan, model, usual_size, listener);
  return plan;
}

JobPlan read_saved_plan(const Arguments& arguments, const Model& model) {
  const auto refuse = [&](bool is_refused, const std::string& flag) {
    require_input(!is_refused, "--{} cannot change the latents of --from_latents. Leave one of them out", flag);
  };
  const SettingsTable decoding = model.decoding_options();
  // Height and width are allowed, since the shape of packed latents does not give them.
  for (const Flag& flag : without(setting_flags(), {"height", "width"}) + shortcut_flags() + input_flags()) {
    refuse(arguments.has(flag.name) && !decoding.has(flag.name), flag.name);
  }
  for (const char* flag : {"prompt_file", "num_images_per_prompt", "lora", "lora_high_noise", "lora_low_noise"})
    refuse(arguments.has(flag), flag);
  Settings given = model.defaults();
  size_options().read(arguments, given);
  SavedLatents saved = SavedLatents::read(arguments.text("from_latents", ""), model, given);
  refuse(arguments.has("height") && given.height != saved.settings.height, "height");
  refuse(arguments.has("width") && given.width != saved.settings.width, "width");
  saved.settings.fps = std::clamp<int64_t>(saved.settings.fps, 1, 240);
  decoding.read(arguments, saved.settings);
  return {.settings = std::move(saved.settings),
          .saved_latents = std::move(saved.latents),
          .record = std::move(saved.record),
          .latents_file = arguments.text("from_latents", "")};
}

}  // namespace

Flags setting_flags() { return all_options().where(is_no_shortcut).flags(); }

JobPlan read_plan(const Arguments& arguments, const Model& model, Listener& listener, Inputs pictures) {
  refuse_other_families_options(arguments, model);
  JobPlan plan = arguments.has("from_latents") ? read_saved_plan(arguments, model)
                                               : read_new_plan(arguments, model, listener, std::move(pictures));
  plan.max_device_memory = arguments.bytes("max_device_memory");
  settle_output(arguments, plan);
  plan.files_read = files_read_by(model);
  for (const auto& [name, files] : plan.input_files)
    plan.files_read.insert(plan.files_read.end(), files.begin(), files.end());
  for (const char* flag : {"prompt_file", "from_latents", "settings_from", "magcache"}) {
    for (const std::string& file : arguments.list(flag)) plan.files_read.emplace_back(file);
  }
  return plan;
}

}  // namespace upslope
