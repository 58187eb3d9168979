#pragma once

#include <array>
#include <filesystem>
#include <vector>

#include "upslope/core/device.h"
#include "upslope/pipelines/wan_model.h"

namespace upslope {

/// Latents that a job left behind, with the settings that made them.
struct SavedLatents {
  Weight latents;  // [prompts, channels, frames, height, width]
  Settings settings;

  /// The sizes come from the tensor, so latents from diffusers serve too.
  static SavedLatents read(const std::filesystem::path& path, const WanModel& model);
};

/// From prompts, or saved latents, to files.
class Job {
 public:
  struct Plan {
    Settings settings;  // as WanModel::fit gives them
    std::filesystem::path output;
    bool outputs_latents = false;
    std::optional<Weight> saved_latents{};
  };

  struct Report {
    std::vector<std::filesystem::path> files;
    std::array<double, stage_names.size()> seconds;
  };

  /// Latents whose result could not be written, and the file that it was meant for.
  struct Rescue {
    std::filesystem::path latents;
    std::filesystem::path output;
  };

  Job(WanModel model, Placement placement, Plan plan);

  /// Checks all that can be checked, and then works. If it throws after denoising, see rescue().
  Report run(Listener& listener);

  const std::optional<Rescue>& rescue() const { return rescue_; }

 private:
  void save_unwritten(size_t first, const std::filesystem::path& meant_for, Listener& listener);

  WanModel model_;
  Placement placement_;
  Plan plan_;
  std::vector<std::vector<float>> unwritten_;  // denoised, and in no committed file yet
  std::optional<Rescue> rescue_;
};

}  // namespace upslope
