#pragma once

#include "upslope/planning/memory_planner.h"
#include "upslope/train/trainer.h"

namespace upslope::train {

/// How a run's frozen weights fit on the device.
struct TrainingPlan {
  BaseQuantization quantize_base;  // This is never automatic.
  Residency residency{};
  size_t bytes = 0;  // The run is predicted to take this much, with the driver's own memory. It is 0 without a dry run.

  size_t in_pool() const { return residency.reserved.total(); }
};

struct TrainingDemand {
  const TrainingConfig* config;
  Clips* clips;
  ParallelConfig parallel{};
  std::span<const ContinuedLora> continued{};
  std::optional<size_t> budget{};
};

/// Fits a run to the device by dry runs of a step on its largest clip. It streams exact weights where a block's compute
/// is long enough to hide that, and otherwise takes int8. Throws an InputError if nothing fits the budget.
TrainingPlan plan_training(const Model& model, Placement placement, const TrainingDemand& demand,
                           AvailableMemory available);

}  // namespace upslope::train
