#pragma once

#include <vector>

#include "upslope/models/scheduler_config.h"

namespace upslope {

/// The noise levels that a job passes through.
struct Schedule {
  /// How Euler's sigmas are spaced before the shift.
  enum class Spacing : uint8_t {
    of_scheduler,  // This is FlowMatchEulerDiscreteScheduler's own spacing, which ends near sigma 0.
    even,          // The sigmas are 1, 1 - 1/n, ..., 1/n, as many pipelines pass them to the scheduler.
  };

  /// Which way a strength's share of the steps is rounded.
  enum class Rounding : uint8_t { up, down };

  std::vector<float> timesteps;  // The model is conditioned on one of these at each step.
  std::vector<float> sigmas;     // There is one sigma for each step, and then a final 0.
  bool starts_from_noise = true;
  int64_t skipped_steps = 0;  // at_strength() left out this many steps before the first.

  /// The schedule of diffusers' UniPCMultistepScheduler, DPMSolverMultistepScheduler or
  /// FlowMatchEulerDiscreteScheduler.
  static Schedule of(const SchedulerConfig& config, int64_t steps, Spacing spacing = Spacing::of_scheduler);
  /// The schedule of these sigmas, once they are shifted, as when a pipeline passes them to its scheduler.
  static Schedule of(const SchedulerConfig& config, const std::vector<double>& unshifted);
  /// The schedule of the timesteps that a model was distilled for. No shift applies to them.
  static Schedule through(const SchedulerConfig& config, std::vector<float> timesteps);

  /// Keeps only the last steps, as diffusers does for image-to-image at this `strength`. None may remain.
  Schedule at_strength(double strength, Rounding rounding = Rounding::up) const;
};

}  // namespace upslope
