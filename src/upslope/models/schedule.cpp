#include "upslope/models/schedule.h"

#include <algorithm>
#include <cmath>

namespace upslope {
namespace {

constexpr double margin = 1e-6;  // The margin keeps the first log signal-to-noise ratio finite.

double shifted(double sigma, double shift) { return shift * sigma / (1 + ((shift - 1) * sigma)); }

bool is_multistep(Solver solver) { return solver == Solver::unipc || solver == Solver::dpm; }

/// The sigma of step `i`, before the shift.
double unshifted_sigma(const SchedulerConfig& config, double i, double steps, Schedule::Spacing of_euler) {
  const double least = 1 / static_cast<double>(config.train_timesteps);
  // The arithmetic follows diffusers' exactly, since the timestep is then truncated to an integer.
  if (config.solver == Solver::dpm) return 1 - (i == 0 ? least : ((steps - i) * ((least - 1) / steps)) + 1);
  double spacing = 1 / steps;
  if (config.solver == Solver::unipc) {
    spacing = (1 - least) / steps;
  } else if (of_euler == Schedule::Spacing::of_scheduler) {
    spacing = (1 - shifted(least, config.shift)) / std::max(steps - 1, 1.0);  // diffusers shifts this end twice.
  }
  return 1 - (i * spacing);
}

}  // namespace

Schedule Schedule::of(const SchedulerConfig& config, int64_t steps, Spacing spacing) {
  std::vector<double> sigmas(static_cast<size_t>(steps));
  for (size_t i = 0; i < sigmas.size(); ++i)
    sigmas[i] = unshifted_sigma(config, static_cast<double>(i), static_cast<double>(steps), spacing);
  return of(config, sigmas);
}

Schedule Schedule::of(const SchedulerConfig& config, const std::vector<double>& unshifted) {
  const auto range = static_cast<double>(config.train_timesteps);
  const double last = shifted(unshifted.back(), config.shift);
  Schedule schedule;
  for (const double given : unshifted) {
    double sigma = shifted(given, config.shift);
    // A single step starts at 1, which cannot be stretched.
    if (config.shift_terminal && unshifted.size() > 1)
      sigma = 1 - ((1 - sigma) * (1 - *config.shift_terminal) / (1 - last));
    if (config.solver == Solver::unipc && schedule.sigmas.empty()) sigma -= margin;
    schedule.sigmas.push_back(static_cast<float>(sigma));
    schedule.timesteps.push_back(is_multistep(config.solver) ? static_cast<float>(std::trunc(sigma * range))
                                                             : schedule.sigmas.back() * static_cast<float>(range));
  }
  schedule.sigmas.push_back(0);
  return schedule;
}

Schedule Schedule::through(const SchedulerConfig& config, std::vector<float> timesteps) {
  const double highest = is_multistep(config.solver) ? 1 - margin : 1;
  std::vector<float> sigmas(timesteps.size() + 1);
  std::ranges::transform(timesteps, sigmas.begin(), [&](double timestep) {
    return static_cast<float>(std::min(timestep / static_cast<double>(config.train_timesteps), highest));
  });
  return {std::move(timesteps), sigmas};
}

Schedule Schedule::at_strength(double strength, Rounding rounding) const {
  const auto steps = static_cast<double>(timesteps.size());
  const double taken = rounding == Rounding::down ? std::floor(steps * strength) : steps * strength;
  const auto skipped = static_cast<int64_t>(std::clamp(steps - taken, 0.0, steps));
  return {{timesteps.begin() + skipped, timesteps.end()}, {sigmas.begin() + skipped, sigmas.end()}, false, skipped};
}

}  // namespace upslope
