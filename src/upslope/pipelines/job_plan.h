#pragma once

#include <array>
#include <filesystem>
#include <vector>

#include "upslope/core/device.h"
#include "upslope/models/model.h"

namespace upslope {

struct JobPlan {
  Settings settings{};  // as Model::fit gives them
  std::filesystem::path output{};
  bool outputs_latents = false;
  std::optional<Weight> saved_latents{};
  std::optional<Picture> image{};
  std::optional<size_t> max_device_memory{};
  int ranks_on_device = 1;
};

struct JobReport {
  std::vector<std::filesystem::path> files{};
  std::array<double, stage_names.size()> seconds{};
  size_t parameter_bytes = 0;    // of a transformer, on the rank that has most
  size_t peak_memory_bytes = 0;  // likewise
  double step_bytes_sent = 0;    // by all ranks
  int64_t passes = 0;            // on this rank
};

/// What a result's metadata tells beside its settings.
nlohmann::json made_by(const Model& model, Placement placement);

/// Of one prompt's latents, as diffusers returns them.
Shape stored_shape(const Model& model, const Settings& settings);

}  // namespace upslope
