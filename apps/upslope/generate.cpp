#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <cstring>

#include "batch.h"
#include "debug_flags.h"
#include "model_flags.h"
#include "ranks.h"
#include "report.h"
#include "result_flags.h"
#include "upslope/engine/engine.h"
#include "upslope/engine/shortcut_flags.h"
#include "xdit_flags.h"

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
      "{} on {} in {}: {}{}x{}{}, {} {} steps, guidance {}, {}, {} text tokens, seed {}{}", model.name(),
      placement.device->name(), placement.dtype,
      s.prompt.size() > 1 ? fmt::format("{} results, ", s.prompt.size()) : "", s.width, s.height,
      model.geometry().temporal_scale == 0 ? "" : fmt::format(", {} frames at {} fps", s.num_frames, s.fps), steps,
      s.sampler, guidance,
      s.timesteps.empty() ? fmt::format("shift {:.4g}", s.flow_shift.value_or(1))
                          : fmt::format("timesteps {}", fmt::join(s.timesteps, " ")),
      s.max_sequence_length, s.seed, s.prompt.size() > 1 ? fmt::format(" to {}", s.seed + s.prompt.size() - 1) : "");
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
  for (const Flag& flag : model_flags() + Flags{{"dtype"}, {"output_type"}, {"output_quality"}}) {
    if (!arguments.has(flag.name) || flag.name.starts_with("lora")) continue;
    command += fmt::format(" --{} {}", flag.name, for_shell(arguments.text(flag.name, "")));
  }
  if (!plan.has_metadata) command += " --no_metadata";
  command += " --from_latents " + for_shell(rescue.latents);
  if (arguments.has("output")) command += " --output " + for_shell(rescue.output);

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

/// Runs a job, and says how to go on if it fails. Without an `engine`, the job has one of its own.
Job::Report run_job(const Batch& batch, const Batch::Entry& entry, const RankContext& rank_context, Engine* engine,
                    Console& console) {
  const Job::Plan& plan = entry.plan;
  const int64_t results = std::ssize(plan.settings.prompt);
  const std::string what = describe(*batch.model(), plan, rank_context.placement);
  console.note(entry.place.empty() ? what : fmt::format("From {}: {}", entry.place, what));
  console.set_prompts(divide_up(results, rank_context.mesh.parallel().data), results);
  Job job(batch.model_for(entry), rank_context.placement, batch.plan_with_inputs(entry), rank_context.mesh);
  try {
    return job.run(console, engine);
  } catch (const std::exception&) {
    if (const auto& rescue = job.rescue()) explain(*rescue, plan, entry.arguments, console);
    if (!entry.place.empty()) console.say(fmt::format("The job of {} did not finish. Any before it did.", entry.place));
    throw;
  }
}

void warn_of_idle_ranks(const Batch& batch, const ParallelConfig& parallel, Console& console) {
  const auto is_guided = [&](const Batch::Entry& entry) { return batch.model()->is_guided(entry.plan.settings); };
  if (parallel.cfg > 1 && std::ranges::none_of(batch.entries(), is_guided)) {
    console.warn("--use_cfg_parallel leaves half of the ranks idle: this job has no pass with a negative prompt");
  }
  const auto is_small = [&](const Batch::Entry& entry) {
    return std::ssize(entry.plan.settings.prompt) < parallel.data;
  };
  if (batch.entries().size() > 1 && std::ranges::any_of(batch.entries(), is_small)) {
    console.warn(
        "--data_parallel_degree leaves ranks idle: lines run side by side only if they differ in just the prompt");
  }
}

void generate(const Arguments& given) {
  const Stopwatch clock;
  Console console(given.has("quiet"));
  Batch batch(given, console);
  const Arguments& arguments = batch.arguments();
  const auto workload = [&](DType dtype) { return batch.workload(dtype); };
  start_ranks_if_asked(arguments, workload);
  note_xdit_flags(arguments, console);
  batch.open();
  const RankContext rank_context = join_parallel_job(arguments, workload, console);
  const Mesh& mesh = rank_context.mesh;
  std::unique_ptr<Engine> engine;
  if (batch.has_lines()) {
    engine = std::make_unique<Engine>(
        rank_context.placement, mesh,
        Engine::Options{.ranks_on_device = rank_context.ranks_on_device, .hosts = job_hosts()});
  }
  batch.settle(rank_context, engine.get());
  warn_of_idle_ranks(batch, mesh.parallel(), console);
  if (!arguments.has("model")) console.note(demo_notice);

  double opening = clock.seconds();
  double started = 0;
  Json jobs = Json::array();
  std::vector<std::string> all_files;
  run_inspected(arguments, mesh.world(), *rank_context.placement.device, console, [&] {
    for (const Batch::Entry& entry : batch.entries()) {
      Job::Report report = run_job(batch, entry, rank_context, engine.get(), console);
      report.seconds[static_cast<size_t>(Stage::load)] += std::exchange(opening, 0);
      const double seconds = clock.seconds() - std::exchange(started, clock.seconds());
      const std::vector<std::string> files(report.files.begin(), report.files.end());
      console.note(fmt::format("Wrote {} in {}; parameter memory {}, peak memory {}{}", fmt::join(files, ", "),
                               duration_text(seconds), bytes_text(report.parameter_bytes),
                               bytes_text(report.peak_memory_bytes),
                               mesh.parallel().ranks() > 1 ? " on the fullest rank" : ""));
      if (arguments.has("quiet") && !arguments.has("json")) print_lines(files);
      all_files.insert(all_files.end(), files.begin(), files.end());
      jobs.push_back(summary(entry.arguments, entry.plan, rank_context, report));
      jobs.back()["seconds"]["total"] = seconds;
    }
  });
  if (mesh.world().rank() > 0 || !arguments.has("json")) return;
  print_report(batch.has_lines() ? Json{{"files", all_files}, {"jobs", jobs}, {"seconds", {{"total", clock.seconds()}}}}
                                 : jobs[0]);
}

}  // namespace

Command generate_command() {
  const Flags sources =
      in_group(groups::inputs,
               {{"prompt_file", "FILE",
                 "A UTF-8 text file with one prompt on each line. In a .jsonl file, each line is a JSON object with a "
                 "prompt and its own settings"},
                {"settings_from", "FILE", "Repeat the job that made this result. Other flags change its settings"},
                {"from_latents", "FILE", "Decode the latents that an earlier job saved"}});
  const Flags printing =
      json_flag() + Flags{{"quiet", "", "Print only warnings, errors and, on standard output, the names of the files",
                           Flag::Takes::nothing, groups::output}};
  return {.name = "generate",
          .help = "Make a video or a picture from a prompt. A setting that is left out takes the model's default",
          .examples = {R"(--prompt "a red ball moving left in the snow" -o ball.mp4)",
                       R"(--model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --prompt "a fox in snow" --preset fast)",
                       R"(--model Tongyi-MAI/Z-Image-Turbo --prompt "a fox" --num_images_per_prompt 4 -o out/fox.jpg)",
                       "--settings_from ball.mp4 --seed random --steps 30"},
          .flags = result_flags() + sources + printing + model_flags() + device_flags() + shortcut_flags() +
                   degree_flags() + rank_flags() + debug_flags() + harmless_xdit_flags(),
          .run = generate};
}

}  // namespace upslope::cli
