#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <cstring>

#include "debug_flags.h"
#include "degree_flags.h"
#include "model_flags.h"
#include "ranks.h"
#include "report.h"
#include "upslope/core/error.h"
#include "upslope/models/registry.h"
#include "upslope/pipelines/job.h"
#include "upslope/pipelines/sampling_flags.h"
#include "upslope/pipelines/shortcut_flags.h"

namespace upslope::cli {
namespace {

std::string describe(const Model& model, const Settings& s, Placement placement) {
  std::string guidance = fmt::format("{}", s.guidance_scale);
  if (s.guidance_scale_2) guidance += fmt::format(" and then {}", *s.guidance_scale_2);
  if (s.true_cfg_scale) guidance += fmt::format(", true CFG {}", *s.true_cfg_scale);
  return fmt::format(
      "{} on {} in {}: {}x{}{}, {} {} steps, guidance {}, {}, {} text tokens, seed {}", model.name(),
      placement.device->name(), placement.dtype, s.width, s.height,
      model.geometry().temporal_scale == 0 ? "" : fmt::format(", {} frames at {} fps", s.num_frames, s.fps),
      s.num_inference_steps, s.sampler, guidance,
      s.timesteps.empty() ? fmt::format("shift {:.4g}", s.flow_shift.value_or(1))
                          : fmt::format("timesteps {}", fmt::join(s.timesteps, " ")),
      s.max_sequence_length, s.seed);
}

std::string for_shell(const std::string& word) {
  const bool is_plain = std::ranges::all_of(
      word, [](unsigned char c) { return std::isalnum(c) != 0 || std::strchr("/._-", c) != nullptr; });
  if (is_plain) return word;
  std::string quoted = "'";
  for (const char c : word) quoted += c == '\'' ? R"('\'')" : std::string(1, c);
  return quoted + "'";
}

void explain(const Job::Rescue& rescue, const Arguments& arguments, Console& console) {
  std::string model;
  std::vector<std::string> flags{"model", "hub"};
  flags.insert(flags.end(), replaceable_parts.begin(), replaceable_parts.end());
  for (const std::string& flag : flags) {
    if (arguments.has(flag)) model += fmt::format(" --{} {}", flag, for_shell(arguments.text(flag, "")));
  }
  console.say(
      fmt::format("The latents are saved in {}. To finish from them without denoising again, run\n"
                  "  upslope generate{} --from_latents {} --output {}",
                  rescue.latents.string(), model, for_shell(rescue.latents), for_shell(rescue.output)));
}

Json summary(const Arguments& arguments, const Job::Plan& plan, const Place& place, const Job::Report& report) {
  const Degrees& degrees = place.mesh.degrees();
  Json json = plan.settings;
  json.update({{"model", arguments.text("model", demo_folder())},
               {"device", place.placement.device->name()},
               {"dtype", format_as(place.placement.dtype)},
               {"output", plan.output.string()},
               {"output_type", plan.outputs_latents ? "latent" : "video"},
               {"preset", arguments.text("preset", "exact")},
               {"files", report.files},
               {"ranks", degrees.ranks()},
               {"data_parallel_degree", degrees.data},
               {"use_cfg_parallel", degrees.cfg > 1},
               {"tensor_parallel_degree", degrees.tensor},
               {"ulysses_degree", degrees.ulysses},
               {"ring_degree", degrees.ring},
               {"pipefusion_parallel_degree", degrees.pipeline},
               {"num_pipeline_patch", degrees.bands},
               {"warmup_steps", degrees.warmup_steps},
               {"passes", report.passes},
               {"denoising_bytes_sent", report.step_bytes_sent},
               {"parameter_memory_bytes", report.parameter_bytes},
               {"peak_memory_bytes", report.peak_memory_bytes}});
  std::vector<std::string> files_given = replaceable_parts;
  files_given.emplace_back("image");
  for (const std::string& flag : files_given) {
    if (arguments.has(flag)) json[flag] = arguments.text(flag, "");
  }
  for (const char* flag : {"lora", "lora_high_noise", "lora_low_noise"}) {
    if (arguments.has(flag)) json[flag] = arguments.list(flag);
  }
  if (plan.max_device_memory) json["max_device_memory"] = *plan.max_device_memory;
  if (arguments.has("threads")) json["threads"] = arguments.whole("threads", 0);
  for (size_t i = 0; i < stage_names.size(); ++i) json["seconds"][stage_names[i]] = report.seconds[i];
  return json;
}

void generate(const Arguments& arguments) {
  const Stopwatch clock;
  Console console;
  std::shared_ptr<const Model> model;
  Job::Plan plan;
  const auto read_request = [&] {
    model = read_model(arguments, console);
    plan = read_plan(arguments, *model, console);
  };
  const auto workload = [&](DType dtype) {
    if (!model) read_request();
    return Workload::of(model, plan.settings, dtype, plan.image || model->image_use() == ImageUse::needed);
  };
  start_ranks_if_asked(arguments, workload);
  read_request();
  const Place place = take_place(arguments, workload, console);
  const Degrees& degrees = place.mesh.degrees();
  plan.ranks_on_device = place.ranks_on_device;
  if (!plan.saved_latents)
    plan.settings = with_shortcuts(arguments, *model, plan.settings, place.placement, degrees, console);
  if (degrees.cfg > 1 && model->cfg_scale(plan.settings, 0) == 1) {
    console.warn("--use_cfg_parallel leaves half of the ranks idle: this job has no pass with a negative prompt");
  }
  if (!arguments.has("model")) console.say(demo_notice);
  console.say(describe(*model, plan.settings, place.placement));
  console.set_prompts(divide_up(std::ssize(plan.settings.prompt), degrees.data), std::ssize(plan.settings.prompt));
  const double opening = clock.seconds();

  Job job(model, place.placement, plan, place.mesh);
  Job::Report report;
  try {
    run_inspected(arguments, place.mesh.world(), *place.placement.device, console, [&] { report = job.run(console); });
  } catch (const std::exception&) {
    if (const auto& rescue = job.rescue()) explain(*rescue, arguments, console);
    throw;
  }
  if (place.mesh.world().rank() > 0) return;
  report.seconds[static_cast<size_t>(Stage::load)] += opening;

  const std::vector<std::string> files(report.files.begin(), report.files.end());
  console.say(fmt::format("Wrote {} in {}; parameter memory {}, peak memory {}{}", fmt::join(files, ", "),
                          duration_text(clock.seconds()), bytes_text(report.parameter_bytes),
                          bytes_text(report.peak_memory_bytes), degrees.ranks() > 1 ? " on the fullest rank" : ""));
  if (!arguments.has("json")) return;
  Json json = summary(arguments, plan, place, report);
  json["seconds"]["total"] = clock.seconds();
  print_report(json);
}

}  // namespace

Command generate_command() {
  return {.name = "generate",
          .help = "Make a video or a picture from a prompt. Settings that are left out take the model's defaults",
          .flags = with_debug_flags(with_rank_flags(
              with_degree_flags(with_shortcut_flags(with_model_flags(with_shared_flags(with_sampling_flags({
                  {"prompt_file", "FILE", "A UTF-8 text file with a prompt on each line"},
                  {"image", "FILE", "The first frame, for an image-to-video model: PNG, JPEG or WebP"},
                  {"model", "DIR|ORG/NAME", "Wan, FLUX.1 or SD3; by default, a small demo model"},
                  {"output", "FILE", "Ends in .mp4, .gif, .png or .safetensors; output.mp4 by default"},
                  {"output_type", "TYPE", "video (the default), or latent to stop before decoding"},
                  {"from_latents", "FILE", "Decode latents that an earlier run saved"},
                  {"no_use_resolution_binning", "", "xDiT's; sizes are never binned", Flag::Takes::nothing},
                  {"use_parallel_vae", "", "xDiT's; all ranks always share the decoding", Flag::Takes::nothing},
              }))))))),
          .run = generate};
}

}  // namespace upslope::cli
