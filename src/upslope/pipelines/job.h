#pragma once

#include <array>
#include <filesystem>
#include <vector>

#include "upslope/core/device.h"
#include "upslope/models/model.h"
#include "upslope/parallel/mesh.h"

namespace upslope {

class Pipeline;

/// Latents that a job left behind, with the settings that made them.
struct SavedLatents {
  Weight latents;  // a row for each prompt, as diffusers returns them
  Settings settings;

  /// The sizes come from the tensor, so latents from diffusers serve too. Where it is a list of patches, they come from
  /// the file's settings, or else from `otherwise`.
  static SavedLatents read(const std::filesystem::path& path, const Model& model, Settings otherwise);
};

/// From prompts, or saved latents, to files. Every rank runs it, and the first writes them.
class Job {
 public:
  struct Plan {
    Settings settings{};  // as Model::fit gives them
    std::filesystem::path output{};
    bool outputs_latents = false;
    std::optional<Weight> saved_latents{};
    std::optional<Picture> image{};
    std::optional<size_t> max_device_memory{};
    int ranks_on_device = 1;
  };

  struct Report {
    std::vector<std::filesystem::path> files{};
    std::array<double, stage_names.size()> seconds{};
    size_t parameter_bytes = 0;    // of a transformer, on the rank that has most
    size_t peak_memory_bytes = 0;  // likewise
    double step_bytes_sent = 0;    // by all ranks
    int64_t passes = 0;            // on this rank
  };

  /// Latents whose result could not be written, and the file that it was meant for.
  struct Rescue {
    std::filesystem::path latents;
    std::filesystem::path output;
  };

  Job(std::shared_ptr<const Model> model, Placement placement, Plan plan, Mesh mesh = Mesh());

  /// Checks all that can be checked, and then works. If it throws after denoising, see rescue().
  Report run(Listener& listener);

  const std::optional<Rescue>& rescue() const { return rescue_; }

 private:
  void generate(Pipeline& pipeline, const std::function<void(size_t, const Weight&)>& on_latents) const;
  void sum_up(const Pipeline& pipeline, Report& report) const;
  void save_unwritten(size_t first, const std::filesystem::path& meant_for, Listener& listener);

  std::shared_ptr<const Model> model_;
  Placement placement_;
  Plan plan_;
  Mesh mesh_;
  std::vector<Weight> unwritten_;  // denoised, and in no committed file yet
  std::optional<Rescue> rescue_;
};

}  // namespace upslope
