#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace upslope {

/// What MagCache (Ma et al. 2025) knows of a model. The defaults are its authors' most usual settings.
struct MagCacheTable {
  /// For each step of a whole schedule, the magnitude of the blocks' residual over that in the step before.
  std::vector<float> ratios{};
  std::vector<float> negative_ratios{};  // The negative prompt takes `ratios` if this is empty.
  double threshold = 0.06;               // These three are the paper's E, K and R.
  int64_t max_skip_steps = 2;
  double retention_ratio = 0.2;
  std::optional<int64_t> computed_entry{};  // A step that takes this entry of the table is never skipped.
  bool skips_first_transformer = true;      // If this is false, only a model's second transformer skips steps.
};

}  // namespace upslope
