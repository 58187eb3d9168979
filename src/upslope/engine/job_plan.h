#pragma once

#include <array>
#include <filesystem>
#include <vector>

#include "upslope/core/device.h"
#include "upslope/io/json.h"
#include "upslope/models/model.h"

namespace upslope {

/// All that a job is asked to do, settled before it starts.
struct JobPlan {
  Settings settings{};  // The settings have been through Model::fit.
  Inputs inputs{};
  std::filesystem::path output{};
  std::optional<int> quality{};  // Only JPEG and WebP take one.
  /// The outputs of a batch of jobs are numbered together: this job's from `first_result`, out of `batch_results`.
  size_t first_result = 0;
  size_t batch_results = 0;
  bool outputs_latents = false;
  std::optional<Weight> saved_latents{};  // If these are set, the job only decodes them.
  std::optional<size_t> max_device_memory{};
  int ranks_on_device = 1;

  Json record{};  // job_record.h describes the record.
  bool has_metadata = true;
  bool replaces_files = true;                       // If this is false, the output takes the next free name.
  std::vector<std::filesystem::path> files_read{};  // No output may overwrite one of these.
  /// This lists only the inputs that came from files.
  std::map<std::string, std::vector<std::filesystem::path>> input_files{};
  std::filesystem::path latents_file{};

  /// Returns the record for `count` prompts from `first` on.
  Json record_of(size_t first, size_t count) const;
};

struct JobReport {
  std::vector<std::filesystem::path> files{};
  std::array<double, stage_names.size()> seconds{};
  size_t parameter_bytes = 0;    // This is the most that any rank holds of one transformer.
  size_t peak_memory_bytes = 0;  // This is the highest peak of any rank.
  double step_bytes_sent = 0;    // This is the sum over all ranks.
  int64_t passes = 0;            // This counts only this rank's passes.
};

/// The shape of one prompt's latents, as diffusers returns them.
Shape stored_shape(const Model& model, const Settings& settings);

}  // namespace upslope
