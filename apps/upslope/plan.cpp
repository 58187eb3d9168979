#include <fmt/ranges.h>

#include "degree_flags.h"
#include "model_flags.h"
#include "report.h"
#include "upslope/engine/shortcut_flags.h"
#include "upslope/models/registry.h"

namespace upslope::cli {
namespace {

constexpr size_t rows_shown = 8;

void print_table(std::span<const Cost> costs, const Cost& alone, const Hardware& hardware, int64_t prompts) {
  fmt::print("{:>12}{:>9}{:>12}{:>9}{:>14}{:>12}  {}\n", "denoising", "gain", "a step", "waiting", "sent a step",
             "memory", "flags");
  for (const Cost& cost : costs) {
    fmt::print("{:>12}{:>8.1f}x{:>12}{:>8.0f}%{:>14}{:>12}  {}{}{}\n", duration_text(cost.seconds),
               alone.seconds / cost.seconds, duration_text(cost.step_seconds),
               100 * cost.waiting_seconds / cost.step_seconds, bytes_text(static_cast<size_t>(cost.step_bytes_sent)),
               bytes_text(static_cast<size_t>(cost.memory_bytes)), cost.parallel.flags(),
               cost.memory_bytes > hardware.memory ? " (weights stream)" : "",
               cost.parallel.data > prompts ? " (some idle)" : "");
  }
}

SettingsTable plan_options() {
  return size_options() + shared_options().named({"num_inference_steps", "guidance_scale"});
}

void plan(const Arguments& arguments) {
  Console console;
  const std::string name = arguments.text("model", "wan-1.3b");
  const bool is_named_size = std::ranges::count(random_model_names(), name) > 0;
  const auto model = is_named_size ? open_random_model(name, {.is_blank = true}) : read_model(arguments, console);
  Settings settings = model->defaults();
  settings.prompt.resize(static_cast<size_t>(arguments.whole("num_prompts", 1, 1, 4096)));
  model->options().where([](const auto& row) { return row.group != groups::shortcuts; }).read(arguments, settings);
  settings.timesteps.clear();
  settings = with_given_shortcuts(arguments, *model, model->fit(settings, console));

  const int devices = std::max(ranks_asked_for(arguments), 1);
  const Hardware hardware = arguments.has("hardware") ? Hardware::named(arguments.text("hardware", ""))
                                                      : Hardware::of(*read_placement(arguments).device);
  const bool is_wide =
      arguments.choice("dtype", {hardware.name == "cpu" ? "fp32" : "bf16", "bf16", "fp16", "fp32"}) == "fp32";
  const Workload work =
      Workload::of(model, settings, model->blank_inputs(settings), is_wide ? DType::f32 : DType::bf16);
  const auto asked = read_parallel_config(arguments);
  std::vector<Cost> costs =
      asked ? std::vector{Cost::of(work, hardware, *asked)} : exact_splits(work, hardware, devices);
  costs.erase(costs.begin() + static_cast<int64_t>(std::min(costs.size(), rows_shown)), costs.end());

  if (!arguments.has("json")) {
    fmt::print("A prediction, not a measurement: {} at {}x{}, {} frames, {} steps{}, {} prompts, on {} x {}\n\n",
               model->name(), settings.width, settings.height, settings.num_frames, work.steps,
               work.skipped_steps > 0 ? fmt::format(" of which {} are skipped", work.skipped_steps) : "", work.prompts,
               devices, hardware.name);
    print_table(costs, Cost::of(work, hardware, {}), hardware, work.prompts);
    return;
  }
  Json json{{"predicted", true}, {"model", model->name()}, {"hardware", hardware.name}, {"num_devices", devices}};
  json["skipped_steps"] = work.skipped_steps;
  for (const Cost& cost : costs) {
    json["splits"].push_back({{"flags", cost.parallel.flags()},
                              {"seconds", cost.seconds},
                              {"step_seconds", cost.step_seconds},
                              {"step_bytes_sent", cost.step_bytes_sent},
                              {"memory_bytes", cost.memory_bytes}});
  }
  print_report(json);
}

}  // namespace

Command plan_command() {
  const Flags own{
      {"model", "NAME", "A model's folder, or one of the sizes that `upslope bench --help` lists; wan-1.3b by default"},
      {"hardware", "NAME|FILE", "A kind of device, or a JSON file of its figures; by default, that of --device"},
      {"num_prompts", "N", "The number of prompts in the job; 1 by default"}};
  return {.name = "plan",
          .help = "Predict the time and memory of a job on up to 1,024 devices, for each way to split it",
          .examples = {"--model wan-14b --hardware h100 --num_devices 8"},
          .flags = own + plan_options().flags() + without(device_flags(), {"max_device_memory", "threads"}) +
                   skipped_step_flags() + degree_flags() + json_flag(),
          .run = plan};
}

}  // namespace upslope::cli
