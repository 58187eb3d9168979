#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <cstring>

#include "debug_flags.h"
#include "degree_flags.h"
#include "model_flags.h"
#include "ranks.h"
#include "report.h"
#include "upslope/engine/earlier_job.h"
#include "upslope/engine/input_flags.h"
#include "upslope/engine/job.h"
#include "upslope/engine/job_flags.h"
#include "upslope/engine/job_record.h"
#include "upslope/engine/shortcut_flags.h"

namespace upslope::cli {
namespace {

std::string describe(const Model& model, const Job::Plan& plan, Placement placement) {
  const Settings& s = plan.settings;
  std::string steps = std::to_string(s.num_inference_steps);
  if (s.strength && !plan.saved_latents) {
    steps = fmt::format("strength {}, {} of {}", *s.strength, model.schedule(s).timesteps.size(), steps);
  }
  std::string guidance = fmt::format("{}", s.guidance_scale);
  for (const auto& [name, value] : s.family.items()) guidance += fmt::format(", {} {}", name, value.dump());
  return fmt::format(
      "{} on {} in {}: {}{}x{}{}, {} {} steps, guidance {}, {}, {} text tokens, seed {}", model.name(),
      placement.device->name(), placement.dtype,
      s.prompt.size() > 1 ? fmt::format("{} prompts, ", s.prompt.size()) : "", s.width, s.height,
      model.geometry().temporal_scale == 0 ? "" : fmt::format(", {} frames at {} fps", s.num_frames, s.fps), steps,
      s.sampler, guidance,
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

void explain(const Job::Rescue& rescue, const Job::Plan& plan, const Arguments& arguments, Console& console) {
  std::string command = "upslope generate";
  for (const Flag& flag : model_flags() + Flags{{"dtype"}, {"output_type"}}) {
    if (!arguments.has(flag.name) || flag.name.starts_with("lora")) continue;
    command += fmt::format(" --{} {}", flag.name, for_shell(arguments.text(flag.name, "")));
  }
  if (!plan.has_metadata) command += " --no_metadata";
  command += " --from_latents " + for_shell(rescue.latents);
  if (plan.replaces_files) command += " --output " + for_shell(rescue.output);

  const size_t all = plan.settings.prompt.size();
  const size_t done = rescue.first_prompt + rescue.prompts;
  const auto which = [&](size_t first, size_t end) {
    return first + 1 == end ? fmt::format("prompt {} of {}", end, all)
                            : fmt::format("prompts {} to {} of {}", first + 1, end, all);
  };
  console.say(fmt::format("The latents are saved in {}. To finish {}from them without denoising again, run\n  {}",
                          rescue.latents.string(), all > 1 ? which(rescue.first_prompt, done) + " " : "", command));
  if (done < all) {
    console.say(fmt::format("That leaves {}: for the same noise, give what is left with --seed {} and another --output",
                            which(done, all), plan.settings.seed + done));
  }
}

Json summary(const Arguments& arguments, const Job::Plan& plan, const RankContext& rank_context,
             const Job::Report& report) {
  const ParallelConfig& parallel = rank_context.mesh.parallel();
  Json json = plan.record;
  json.update({{"device", rank_context.placement.device->name()},
               {"output", plan.output.string()},
               {"output_type", plan.outputs_latents ? "latent" : "video"},
               {"preset", arguments.text("preset", "exact")},
               {"files", report.files},
               {"ranks", parallel.ranks()},
               {"data_parallel_degree", parallel.data},
               {"use_cfg_parallel", parallel.cfg > 1},
               {"tensor_parallel_degree", parallel.tensor},
               {"ulysses_degree", parallel.ulysses},
               {"ring_degree", parallel.ring},
               {"pipefusion_parallel_degree", parallel.pipeline},
               {"num_pipeline_patch", parallel.pipeline_patches},
               {"warmup_steps", parallel.warmup_steps},
               {"passes", report.passes},
               {"denoising_bytes_sent", report.step_bytes_sent},
               {"parameter_memory_bytes", report.parameter_bytes},
               {"peak_memory_bytes", report.peak_memory_bytes}});
  if (plan.max_device_memory) json["max_device_memory"] = *plan.max_device_memory;
  if (arguments.has("threads")) json["threads"] = arguments.whole("threads", 0);
  for (size_t i = 0; i < stage_names.size(); ++i) json["seconds"][stage_names[i]] = report.seconds[i];
  return json;
}

void generate(const Arguments& given) {
  const Stopwatch clock;
  const EarlierJob earlier(given);
  const Arguments arguments = earlier.arguments();
  Console console;
  std::shared_ptr<const Model> model;
  Job::Plan plan;
  const auto read_request = [&] {
    model = read_model(arguments, console);
    plan = read_plan(arguments, *model, console);
  };
  const auto workload = [&](DType dtype) {
    if (!model) read_request();
    return Workload::of(model, plan.settings, plan.saved_latents ? model->blank_inputs(plan.settings) : plan.inputs,
                        dtype);
  };
  start_ranks_if_asked(arguments, workload);
  read_request();
  const RankContext rank_context = join_parallel_job(arguments, workload, console);
  const ParallelConfig& parallel = rank_context.mesh.parallel();
  plan.ranks_on_device = rank_context.ranks_on_device;
  if (!plan.saved_latents)
    plan.settings = with_shortcuts(arguments, *model, plan.settings, rank_context.placement, parallel, console);
  plan.record = job_record(model_record(*model, arguments), *model, plan, rank_context.placement.dtype, parallel);
  earlier.require_same_files(plan.record);
  if (HostCommunicator* hosts = job_hosts()) follow_first_rank(plan, *model, *hosts);
  require_stats_file_of_its_own(arguments, plan.output, plan.files_read);
  if (parallel.cfg > 1 && !model->is_guided(plan.settings)) {
    console.warn("--use_cfg_parallel leaves half of the ranks idle: this job has no pass with a negative prompt");
  }
  if (!arguments.has("model")) console.say(demo_notice);
  console.say(describe(*model, plan, rank_context.placement));
  console.set_prompts(divide_up(std::ssize(plan.settings.prompt), parallel.data), std::ssize(plan.settings.prompt));
  const double opening = clock.seconds();

  Job job(model, rank_context.placement, plan, rank_context.mesh);
  Job::Report report;
  try {
    run_inspected(arguments, rank_context.mesh.world(), *rank_context.placement.device, console,
                  [&] { report = job.run(console); });
  } catch (const std::exception&) {
    if (const auto& rescue = job.rescue()) explain(*rescue, plan, arguments, console);
    throw;
  }
  if (rank_context.mesh.world().rank() > 0) return;
  report.seconds[static_cast<size_t>(Stage::load)] += opening;

  const std::vector<std::string> files(report.files.begin(), report.files.end());
  console.say(fmt::format("Wrote {} in {}; parameter memory {}, peak memory {}{}", fmt::join(files, ", "),
                          duration_text(clock.seconds()), bytes_text(report.parameter_bytes),
                          bytes_text(report.peak_memory_bytes), parallel.ranks() > 1 ? " on the fullest rank" : ""));
  if (!arguments.has("json")) return;
  Json json = summary(arguments, plan, rank_context, report);
  json["seconds"]["total"] = clock.seconds();
  print_report(json);
}

}  // namespace

Command generate_command() {
  constexpr auto nothing = Flag::Takes::nothing;
  const Flags sources =
      in_group(groups::inputs,
               {{"prompt_file", "FILE", "A UTF-8 text file with one prompt on each line"},
                {"settings_from", "FILE", "Repeat the job that made this result. Other flags change its settings"},
                {"from_latents", "FILE", "Decode the latents that an earlier job saved"}});
  const Flags outputs =
      in_group(groups::output,
               {{"output", "FILE",
                 "A file that ends in .mp4, .gif, .png or .safetensors; by default output.mp4, or the next free name"},
                {"output_type", "TYPE", "video (the default), or latent to stop before decoding"},
                {"no_metadata", "", "Leave the prompt and the settings out of the output file", nothing}});
  const Flags xdit =
      in_group("Accepted for xDiT's scripts",
               {{"no_use_resolution_binning", "", "Changes nothing, since sizes are never binned", nothing},
                {"use_parallel_vae", "", "Changes nothing, since all ranks always share the decoding", nothing}});
  return {.name = "generate",
          .help = "Make a video or a picture from a prompt. A setting that is left out takes the model's default",
          .examples = {R"(--prompt "a red ball moving left in the snow" --output ball.mp4)",
                       R"(--model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --prompt "a fox in snow" --preset fast)",
                       "--settings_from ball.mp4 --seed random"},
          .flags = setting_flags() + input_flags() + sources + outputs + json_flag() + model_flags() + device_flags() +
                   shortcut_flags() + degree_flags() + rank_flags() + debug_flags() + xdit,
          .run = generate};
}

}  // namespace upslope::cli
