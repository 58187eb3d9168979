#include <algorithm>
#include <cmath>

#include "model_flags.h"
#include "report.h"
#include "trial_job.h"
#include "upslope/core/copy.h"
#include "upslope/engine/engine.h"
#include "upslope/engine/magcache_file.h"
#include "upslope/io/output_folders.h"
#include "upslope/io/pending_file.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/reduce.h"
#include "upslope/sampling/step_cache.h"

namespace upslope::cli {
namespace {

/// Averages, over tokens and prompts, the norm of a token's residual over its norm in the step before.
class MagnitudeRatios {
 public:
  explicit MagnitudeRatios(size_t steps) : sums_(steps), counts_(steps) {}

  void add(int64_t step, const Tensor& residual) {
    const Tensor wide = cast(residual, DType::f32);
    const std::vector<float> before = std::exchange(norms_, sqrt(row_sum(wide * wide)).to_host());
    if (std::exchange(step_, step) != step - 1) return;
    for (size_t token = 0; token < before.size(); ++token) {
      if (before[token] == 0) continue;
      sums_[step] += norms_[token] / before[token];
      ++counts_[step];
    }
  }

  bool is_empty() const { return norms_.empty(); }

  /// A step with no measurement, such as the first, gets 1.
  std::vector<float> means() const {
    std::vector<float> means(sums_.size(), 1);
    for (size_t step = 0; step < means.size(); ++step) {
      if (counts_[step] > 0) means[step] = static_cast<float>(std::clamp(sums_[step] / counts_[step], 0.001, 1000.0));
    }
    return means;
  }

 private:
  std::vector<double> sums_;
  std::vector<double> counts_;
  int64_t step_ = -1;
  std::vector<float> norms_;
};

void calibrate(const Arguments& arguments) {
  Console console;
  const auto model = read_model(arguments, console);
  JobPlan plan = read_trial_job(arguments, *model, console);
  const Settings exact = plan.settings;
  const size_t steps = model->schedule(exact).timesteps.size();
  require_input(std::cmp_equal(steps, exact.num_inference_steps) || !exact.strength,
                "a table covers all of the steps, but this job's strength leaves some out. Give --strength 1");
  require_input(steps > 1, "a table compares each step with the one before. Give --steps above 1");
  std::filesystem::path output = arguments.text("output", "");
  if (!arguments.has("output") || names_a_folder(output)) output = free_name(output / "magcache.json");
  require_no_input("--output", output, plan.files_read);
  require_writable(output);

  // A step cache that retains every step stores each residual, and skips nothing.
  plan.settings.shortcuts = {.use_magcache = true, .retention_ratio = 1, .mag_ratios = {1}};
  std::array ratios{MagnitudeRatios(steps), MagnitudeRatios(steps)};
  console.set_prompts(std::ssize(exact.prompt), 1);
  Engine engine(read_placement(arguments), Mesh(), {.is_for_one_job = true});
  engine.run(model, plan, console, {.on_residual = [&](Branch branch, int64_t step, const Tensor& residual) {
               ratios[branch].add(step, residual);
             }});
  const MagCacheTable table{ratios[conditional].means(),
                            ratios[unconditional].is_empty() ? std::vector<float>() : ratios[unconditional].means()};
  const Json contents = magcache_file(table, *model, exact);
  PendingFile file(with_folders_made(output));
  file.write(contents.dump(1, ' ', false, Json::error_handler_t::replace) + "\n");
  file.commit();

  plan.settings.shortcuts = {.use_magcache = true, .mag_ratios = table.ratios};
  const int64_t computed = computed_steps(*model, plan.settings);
  console.say(fmt::format(
      "Wrote {0}, with which the blocks run in {1} of {2} steps. To see what that costs, run `upslope bench --quality` "
      "with this model and --magcache {0}",
      output.string(), computed, steps));
  if (arguments.has("json"))
    print_report({{"output", output.string()}, {"computed_steps", computed}, {"table", contents}});
}

}  // namespace

Command calibrate_command() {
  const Flag output{"output", "FILE", "The table's file; by default magcache.json, or the next free name",
                    Flag::Takes::one, groups::output};
  return {.name = "calibrate",
          .help = "Measure a model's MagCache table, by which --magcache and the presets skip steps",
          .examples = {"--steps 50 -o shapes.json",
                       "--model stabilityai/stable-diffusion-3.5-medium --prompt_file prompts.txt"},
          .flags = trial_job_flags() + Flags{output} + json_flag() + model_flags() + device_flags(),
          .run = calibrate};
}

}  // namespace upslope::cli
