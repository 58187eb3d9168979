#pragma once

#include <filesystem>
#include <vector>

#include "upslope/engine/job_plan.h"
#include "upslope/parallel/mesh.h"

namespace upslope {

class Engine;

/// Latents that an earlier job saved, with the settings that made them.
struct SavedLatents {
  Weight latents;  // There is a row for each prompt, in diffusers' layout.
  Settings settings;
  Json record{};  // The record is null if the file has none.

  /// The sizes come from the tensor's shape, so latents from diffusers work too. For packed latents,
  /// they come from the file's record, or else from `otherwise`.
  static SavedLatents read(const std::filesystem::path& path, const Model& model, Settings otherwise);
};

/// Generates output files from prompts or saved latents. Every rank runs the job, and the first writes the files.
class Job {
 public:
  using Plan = JobPlan;
  using Report = JobReport;

  /// The saved latents of results that could not be written, and an output name that replaces no other prompt's file.
  struct Rescue {
    std::filesystem::path latents;
    std::filesystem::path output;
    size_t first_prompt;
    size_t prompts;
  };

  Job(std::shared_ptr<const Model> model, Placement placement, Plan plan, Mesh mesh = Mesh());

  /// Checks all that it can first, and then runs the job. If it throws after denoising, see rescue(). A `shared`
  /// engine keeps the model for other jobs.
  Report run(Listener& listener, Engine* shared = nullptr);

  const std::optional<Rescue>& rescue() const { return rescue_; }

 private:
  void save_unwritten(size_t first, const std::filesystem::path& meant_for, Listener& listener);

  std::shared_ptr<const Model> model_;
  Placement placement_;
  Plan plan_;
  Mesh mesh_;
  std::vector<Weight> unwritten_;  // These latents are denoised, but in no committed file yet.
  std::optional<Rescue> rescue_;
};

}  // namespace upslope
