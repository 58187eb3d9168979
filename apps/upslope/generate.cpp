#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <cstring>
#include <random>

#include "command.h"
#include "console.h"
#include "upslope/core/error.h"
#include "upslope/io/json.h"
#include "upslope/io/text/prompt.h"
#include "upslope/pipelines/job.h"

namespace upslope::cli {
namespace {

constexpr std::string_view demo_notice =
    "Using wan-shapes, the small bundled demo model. It knows only prompts such as \"a red ball moving left in the "
    "snow\".\nFor a real model, pass --model DIR: a Wan2.1 folder such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers.";

uint64_t read_seed(const Arguments& arguments, uint64_t otherwise) {
  if (arguments.text("seed", "") == "random") return std::random_device()();  // 32 bits are all that the noise uses
  return static_cast<uint64_t>(arguments.whole("seed", static_cast<int64_t>(otherwise), 0, INT64_MAX));
}

Settings read_settings(const Arguments& arguments, Settings settings) {
  settings.prompt = arguments.list("prompt");
  for (const std::string& file : arguments.list("prompt_file")) {
    for (std::string& prompt : read_prompt_file(file)) settings.prompt.push_back(std::move(prompt));
  }
  settings.negative_prompt = arguments.text("negative_prompt", settings.negative_prompt);
  settings.seed = read_seed(arguments, settings.seed);
  read_size(arguments, settings);
  settings.num_inference_steps = arguments.whole("num_inference_steps", settings.num_inference_steps);
  settings.guidance_scale = arguments.number("guidance_scale", settings.guidance_scale);
  settings.flow_shift = arguments.number("flow_shift", settings.flow_shift);
  settings.max_sequence_length = arguments.whole("max_sequence_length", settings.max_sequence_length);
  if (arguments.has("sampler")) {
    settings.sampler = arguments.choice("sampler", {"unipc", "euler"}) == "unipc" ? Solver::unipc : Solver::euler;
  }
  return settings;
}

Job::Plan read_plan(const Arguments& arguments, const WanModel& model, Console& console) {
  Job::Plan plan{.settings = {}, .output = {}};
  if (arguments.has("from_latents")) {
    for (const char* flag : {"prompt", "prompt_file", "negative_prompt", "seed", "height", "width", "num_frames",
                             "num_inference_steps", "guidance_scale", "flow_shift", "sampler", "max_sequence_length"}) {
      require_input(!arguments.has(flag), "--{} cannot change the latents of --from_latents. Leave one of them out",
                    flag);
    }
    SavedLatents saved = SavedLatents::read(arguments.text("from_latents", ""), model);
    plan.settings = std::move(saved.settings);
    plan.saved_latents = std::move(saved.latents);
  } else {
    plan.settings = read_settings(arguments, model.defaults());
  }
  plan.settings.fps = arguments.whole("fps", plan.settings.fps);
  plan.settings = model.fit(plan.settings, console);

  // xDiT calls decoded frames "pil".
  plan.outputs_latents = arguments.choice("output_type", {"video", "latent", "pil"}) == "latent";
  const char* ending = plan.settings.num_frames == 1 ? "png" : "mp4";
  plan.output = arguments.text("output", fmt::format("output.{}", plan.outputs_latents ? "safetensors" : ending));
  return plan;
}

std::string describe(const WanModel& model, const Settings& s, Placement placement) {
  return fmt::format("{} on {} in {}: {}x{}, {} frames at {} fps, {} {} steps, guidance {}, shift {}, seed {}",
                     model.name, placement.device->name(), placement.dtype, s.width, s.height, s.num_frames, s.fps,
                     s.num_inference_steps, s.sampler, s.guidance_scale, s.flow_shift, s.seed);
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
  const std::string model = arguments.has("model") ? " --model " + for_shell(arguments.text("model", "")) : "";
  console.say(
      fmt::format("The latents are saved in {}. To finish from them without denoising again, run\n"
                  "  upslope generate{} --from_latents {} --output {}",
                  rescue.latents.string(), model, for_shell(rescue.latents), for_shell(rescue.output)));
}

void generate(const Arguments& arguments) {
  const Stopwatch clock;
  Console console;
  const std::string folder = arguments.text("model", WanModel::demo_folder());
  const WanModel model = WanModel::open(folder);
  const Job::Plan plan = read_plan(arguments, model, console);
  const Placement placement = read_placement(arguments);
  if (!arguments.has("model")) console.say(demo_notice);
  console.say(describe(model, plan.settings, placement));
  console.set_prompts(plan.settings.prompt.size());
  const double opening = clock.seconds();

  Job job(model, placement, plan);
  Job::Report report{};
  try {
    report = job.run(console);
  } catch (const std::exception&) {
    if (const auto& rescue = job.rescue()) explain(*rescue, arguments, console);
    throw;
  }
  report.seconds[static_cast<size_t>(Stage::load)] += opening;

  const std::vector<std::string> files(report.files.begin(), report.files.end());
  const size_t peak = placement.device->peak_memory();
  console.say(fmt::format("Wrote {} in {}; peak memory {}", fmt::join(files, ", "), duration_text(clock.seconds()),
                          bytes_text(peak)));
  if (!arguments.has("json")) return;

  Json json = plan.settings;
  json.update({{"model", folder},
               {"device", placement.device->name()},
               {"dtype", format_as(placement.dtype)},
               {"output", plan.output.string()},
               {"output_type", plan.outputs_latents ? "latent" : "video"},
               {"files", files},
               {"ranks", 1},
               {"peak_memory_bytes", peak}});
  if (arguments.has("threads")) json["threads"] = arguments.whole("threads", 0);
  for (size_t i = 0; i < stage_names.size(); ++i) json["seconds"][stage_names[i]] = report.seconds[i];
  json["seconds"]["total"] = clock.seconds();
  fmt::print("{}\n", json.dump(-1, ' ', false, Json::error_handler_t::replace));
}

}  // namespace

Command generate_command() {
  return {.name = "generate",
          .help = "Make a video or a picture from a prompt. Settings that are left out take the model's defaults",
          .flags = with_shared_flags({
              {"prompt", "TEXT", "What to show. Several prompts make several clips", Flag::Takes::several},
              {"prompt_file", "FILE", "A UTF-8 text file with a prompt on each line"},
              {"negative_prompt", "TEXT", "What to steer away from"},
              {"model", "DIR", "A Wan2.1 folder in diffusers' layout; by default, a small demo model"},
              {"output", "FILE", "Ends in .mp4, .gif, .png or .safetensors; output.mp4 by default"},
              {"output_type", "TYPE", "video (the default), or latent to stop before decoding"},
              {"from_latents", "FILE", "Decode latents that an earlier run saved"},
              {"seed", "N|random", "Prompt i gets this plus i; 42 by default"},
              {"num_inference_steps", "N", "Denoising steps"},
              {"guidance_scale", "X", "How hard to follow the prompt; 1 or less turns guidance off"},
              {"sampler", "NAME", "unipc or euler"},
              {"flow_shift", "X", "Higher values spend more of the steps at high noise"},
              {"max_sequence_length", "N", "The tokens that a prompt is cut or padded to"},
              {"fps", "N", "Frames a second in the output"},
          }),
          .run = generate};
}

}  // namespace upslope::cli
