#include "bench_quality.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <sstream>

#include "degree_flags.h"
#include "model_flags.h"
#include "report.h"
#include "trial_job.h"
#include "upslope/engine/engine.h"
#include "upslope/engine/shortcut_flags.h"
#include "upslope/models/registry.h"

namespace upslope::cli {
namespace {

constexpr double psnr_of_equals = 150;  // fp32 pixels resolve no more than this, and JSON has no infinity.

/// One way to run the job, and what came of it.
struct QualityTrial {
  Settings settings;
  ParallelConfig parallel{};
  std::vector<Weight> latents{};
  std::vector<double> seconds{};  // Each prompt's denoising took this long.
  int64_t passes = 0;
  std::vector<double> psnr{};

  std::string flags() const {
    const std::string patches =
        parallel.pipeline_patches > 1 ? fmt::format(" --num_pipeline_patch {}", parallel.pipeline_patches) : "";
    const std::string all = flags_for(settings.shortcuts) + patches;
    return all.substr(all.starts_with(' ') ? 1 : 0);
  }

  /// The lower median leaves out the first prompt's warm-up.
  double median_seconds() const {
    std::vector<double> sorted = seconds;
    std::ranges::sort(sorted);
    return sorted[(sorted.size() - 1) / 2];
  }
};

/// Times the steps of each prompt, and passes the rest on to the console.
class StepsClock final : public Listener {
 public:
  StepsClock(Console& console, std::vector<double>& seconds) : console_(&console), seconds_(&seconds) {}

  void progress(Stage stage, double done, int64_t total) override { console_->progress(stage, done, total); }
  void note(std::string_view message) override { console_->note(message); }
  void warn(const Message& message) override { console_->warn(message); }
  void steps_done(int64_t count) override {
    if (count == 0) {
      clock_ = {};
      seconds_->push_back(0);
    }
    seconds_->back() = clock_.seconds();
  }

 private:
  Console* console_;
  std::vector<double>* seconds_;
  Stopwatch clock_;
};

/// Adds the flags of one --variants word, such as preset=fast,quantize=none, to the command line's.
Arguments with_variant(const Arguments& arguments, const std::string& variant) {
  const Flags known = shortcut_flags() + Flags{{"num_pipeline_patch"}, {"warmup_steps"}};
  Arguments::Values values = arguments.values();
  std::istringstream parts(variant);
  for (std::string part; std::getline(parts, part, ',');) {
    const std::string name = part.substr(0, part.find('='));
    const auto flag = std::ranges::find(known, name, &Flag::name);
    require_input(flag != known.end() && (name == part) == (flag->takes == Flag::Takes::nothing),
                  "--variants '{}' cannot be used. Give shortcuts as in preset=fast or use_teacache,cache_order=1",
                  part);
    values[name] = {name == part ? "true" : part.substr(name.size() + 1)};
  }
  return Arguments(std::move(values));
}

QualityTrial read_trial(const Arguments& arguments, const Model& model, const Settings& exact, Placement placement,
                        Console& console) {
  const ParallelConfig parallel = read_parallel_config(arguments).value_or(ParallelConfig());
  const QualityTrial trial{with_shortcuts(arguments, model, exact, placement, parallel, console), parallel};
  require_input(!trial.flags().empty(),
                "--quality has nothing to measure, since this job is exact. Give a shortcut, such as --preset fast");
  return trial;
}

void denoise_trial(const std::shared_ptr<const Model>& model, JobPlan plan, Placement placement, QualityTrial& trial) {
  Console console;
  console.set_prompts(std::ssize(plan.settings.prompt), 1);
  console.say(fmt::format("Denoising {}", trial.flags().empty() ? "exactly" : "with " + trial.flags()));
  plan.settings = trial.settings;
  StepsClock clock(console, trial.seconds);
  Engine engine(placement, Mesh(trial.parallel), {.is_for_one_job = true});
  trial.passes =
      engine.run(model, plan, clock, {.on_latents = [&](const Weight& made) { trial.latents.push_back(made); }}).passes;
}

/// Decodes one prompt's latents at a time, so that only two results are in memory.
void measure_psnr(const std::shared_ptr<const Model>& model, const JobPlan& job, Placement placement, Console& console,
                  const QualityTrial& exact, std::vector<QualityTrial>& trials) {
  Engine engine(placement, Mesh(), {});
  Listener nobody;
  const auto pixels_of = [&](const Weight& latents) {
    std::vector<float> pixels;
    engine.run(
        model,
        {.settings = job.settings.part(0, 1), .saved_latents = latents, .max_device_memory = job.max_device_memory},
        nobody,
        {.on_values = [&](std::span<const float> frame) { pixels.insert(pixels.end(), frame.begin(), frame.end()); }});
    return pixels;
  };
  const size_t prompts = exact.latents.size();
  for (size_t prompt = 0; prompt < prompts; ++prompt) {
    console.tally("Comparing", static_cast<double>(prompt) / static_cast<double>(prompts),
                  fmt::format("{}/{}", prompt, prompts));
    const std::vector<float> right = pixels_of(exact.latents[prompt]);
    for (QualityTrial& trial : trials) {
      const std::vector<float> pixels = pixels_of(trial.latents[prompt]);
      const double squares = std::inner_product(right.begin(), right.end(), pixels.begin(), 0.0, std::plus(),
                                                [](double a, double b) { return (a - b) * (a - b); });
      trial.psnr.push_back(std::min(-10 * std::log10(squares / static_cast<double>(right.size())), psnr_of_equals));
    }
  }
}

Json result_of(const QualityTrial& trial, const QualityTrial& exact) {
  const auto prompts = static_cast<double>(trial.latents.size());
  Json result{{"passes", static_cast<double>(trial.passes) / prompts}, {"denoise_seconds", trial.median_seconds()}};
  if (trial.psnr.empty()) return result;
  result.update({{"flags", trial.flags()},
                 {"shortcuts", trial.settings.shortcuts},
                 {"speedup", exact.median_seconds() / trial.median_seconds()},
                 {"psnr", trial.psnr},
                 {"mean_psnr", std::reduce(trial.psnr.begin(), trial.psnr.end()) / prompts},
                 {"worst_psnr", std::ranges::min(trial.psnr)}});
  return result;
}

void print_quality(const Json& report) {
  const Json& exact = report["exact"];
  fmt::print("{:>8}{:>10}{:>8}{:>12}{:>10}  {}\n", "mean dB", "worst dB", "passes", "denoising", "speed-up", "flags");
  fmt::print("{:>26.0f}{:>12}{:>10}  exact\n", exact["passes"].get<double>(),
             duration_text(exact["denoise_seconds"].get<double>()), "");
  for (const Json& row : report["results"]) {
    fmt::print("{:>8.1f}{:>10.1f}{:>8.0f}{:>12}{:>9.2f}x  {}\n", row["mean_psnr"].get<double>(),
               row["worst_psnr"].get<double>(), row["passes"].get<double>(),
               duration_text(row["denoise_seconds"].get<double>()), row["speedup"].get<double>(),
               row["flags"].get<std::string>());
  }
}

}  // namespace

Flags quality_flags() {
  const Flag variants{"variants", "FLAGS",
                      "Several sets of shortcuts to measure, such as preset=fast use_teacache,cache_order=1",
                      Flag::Takes::several};
  return in_group("For --quality",
                  Flags{variants} + without(trial_job_flags(), {"height", "width", "num_frames", "guidance_scale",
                                                                "max_sequence_length"}));
}

void bench_quality(const Arguments& arguments) {
  require_input(std::ranges::count(random_model_names(), arguments.text("model", "")) == 0,
                "--quality needs real weights, but --model {} has random ones. Give a model's folder or name",
                arguments.text("model", ""));
  Console console;
  const auto model = read_model(arguments, console);
  const JobPlan job = read_trial_job(arguments, *model, console);
  const Placement placement = read_placement(arguments);
  std::vector<QualityTrial> trials;
  for (const std::string& variant :
       arguments.has("variants") ? arguments.list("variants") : std::vector<std::string>(1)) {
    trials.push_back(read_trial(with_variant(arguments, variant), *model, job.settings, placement, console));
  }
  const Settings& s = job.settings;
  console.say(fmt::format("{} on {} in {}: {} prompts, {}x{}, {} frames, {} steps", model->name(),
                          placement.device->name(), placement.dtype, s.prompt.size(), s.width, s.height, s.num_frames,
                          s.num_inference_steps));

  QualityTrial exact{job.settings};
  denoise_trial(model, job, placement, exact);
  for (QualityTrial& trial : trials) denoise_trial(model, job, placement, trial);
  measure_psnr(model, job, placement, console, exact, trials);

  Json report{{"model", model->name()},
              {"device", placement.device->name()},
              {"hardware", placement.device->traits().description},
              {"dtype", format_as(placement.dtype)},
              {"settings", job.settings},
              {"exact", result_of(exact, exact)}};
  for (const QualityTrial& trial : trials) report["results"].push_back(result_of(trial, exact));
  console.say("The PSNR is of the pixels against the exact result's, and the time is that of the median prompt");
  arguments.has("json") ? print_report(report) : print_quality(report);
}

}  // namespace upslope::cli
