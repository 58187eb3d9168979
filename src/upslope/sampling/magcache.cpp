#include "upslope/sampling/magcache.h"

#include <algorithm>
#include <cmath>

namespace upslope {
namespace {

/// Returns the table's entry that is nearest to a step. A tie goes to the even one, as in NumPy.
int64_t nearest_entry(int64_t step, int64_t steps, int64_t entries) {
  if (steps == 1) return entries - 1;
  return std::llrint(static_cast<double>(step) * (static_cast<double>(entries - 1) / static_cast<double>(steps - 1)));
}

/// Returns how many of a transformer's first steps are never skipped. The rules for a model with two are those of the
/// authors' scripts.
int64_t retained_steps(const MagCacheTable& table, Range steps, bool is_first_of_two) {
  if (is_first_of_two && !table.skips_first_transformer) return steps.count;
  const double share = table.retention_ratio * static_cast<double>(steps.count);
  return steps.first > 0 && table.skips_first_transformer ? static_cast<int64_t>(share) + 1 : std::llround(share);
}

/// The error of reusing the last computed residual.
struct SkipError {
  double ratio = 1;
  double sum = 0;
  int64_t steps = 0;

  void add(double step_ratio) {
    ratio *= step_ratio;
    sum += std::abs(1 - ratio);
    ++steps;
  }
};

}  // namespace

MagCacheTable magcache_table(const Model& model, const Settings& settings) {
  const Shortcuts& s = settings.shortcuts;
  std::optional<MagCacheTable> found = model.magcache(settings);
  if (!s.mag_ratios.empty()) found = {s.mag_ratios, s.negative_mag_ratios};
  require_option(found.has_value(),
                 "{} needs a table, and none is published for {}. Make one with `upslope calibrate`, and give it to "
                 "--magcache",
                 Field{"use_magcache"}, model.name());
  MagCacheTable table = found.value_or(MagCacheTable());
  table.threshold = s.cache_threshold.value_or(table.threshold);
  table.retention_ratio = s.retention_ratio.value_or(table.retention_ratio);
  if (s.max_skip_steps > 0) table.max_skip_steps = s.max_skip_steps;
  return table;
}

std::vector<bool> magcache_schedule(const Model& model, const Settings& settings, Branch branch) {
  if (!settings.shortcuts.use_magcache) return {};
  const MagCacheTable table = magcache_table(model, settings);
  const bool is_negative = branch == unconditional;
  const std::vector<float>& ratios =
      is_negative && !table.negative_ratios.empty() ? table.negative_ratios : table.ratios;
  const int64_t every = is_negative ? settings.shortcuts.negative_every : 1;
  const std::vector<float> timesteps = model.schedule(settings).timesteps;
  const int64_t count = std::ssize(timesteps);
  // With a strength, the job takes only the last steps of the whole schedule that the table describes.
  const int64_t whole = settings.strength ? std::max(settings.num_inference_steps, count) : count;
  const int64_t of_first = std::ranges::count_if(timesteps, [&](float t) { return model.transformer_at(t) == 0; });

  std::vector<bool> computes(timesteps.size(), true);
  SkipError error;
  for (const Range steps : {Range{0, of_first}, Range{of_first, count - of_first}}) {
    const int64_t retained = retained_steps(table, steps, steps.end() < count);
    for (int64_t step = steps.first + std::max<int64_t>(retained, 1); step < steps.end(); ++step) {
      const int64_t entry = nearest_entry(step + whole - count, whole, std::ssize(ratios));
      error.add(ratios[entry]);
      const bool is_close = error.sum < table.threshold && error.steps <= table.max_skip_steps;
      computes[step] = (step - steps.first) % every == 0 && (!is_close || entry == table.computed_entry);
      if (computes[step]) error = {};
    }
  }
  return computes;
}

}  // namespace upslope
