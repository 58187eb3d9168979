#pragma once

#include <optional>

#include "upslope/models/model.h"
#include "upslope/parallel/mesh.h"
#include "upslope/sampling/memory_plan.h"

namespace upslope {

/// The memory that every rank's device can give to this program.
struct AvailableMemory {
  size_t free;
  size_t overhead;  // The driver and its libraries will take this part of `free`.

  /// All ranks measure at the same time. `ranks_on_device` of them share this device.
  static AvailableMemory of(Device& device, int ranks_on_device, const Mesh& mesh = Mesh());
};

/// Adds room to a dry run's peak for gaps between the pool's blocks, and for the kernels' own workspace.
size_t with_slack(size_t bytes);
/// Adds room for the gaps between weights.
size_t with_gaps(size_t weights);
/// Returns room for the streamed blocks that are on their way, from a step's peaks with resident and with streamed
/// blocks.
size_t room_for_transfers(size_t resident_peak, size_t streamed_peak);
/// Formats a size, rounded up, as --max_device_memory takes it.
std::string in_gibibytes(size_t bytes);

/// What a job has to fit in memory.
struct MemoryDemand {
  const Settings* settings;
  const Inputs* inputs;
  int64_t prompts;  // This many prompts are encoded together. It is 0 for a job that only decodes.
  bool decodes = true;
  std::optional<size_t> budget{};  // The budget covers all that this program takes on the device.
};

/// Fits a job to the device by a dry run: it runs each stage on a device that has only shapes, and loads no weight.
/// Throws an InputError if the weights disagree with their config, or the job cannot fit.
MemoryPlan plan_memory(const std::shared_ptr<const Model>& model, Placement placement, const MemoryDemand& demand,
                       AvailableMemory available, const Mesh& mesh = Mesh());

}  // namespace upslope
