#pragma once

#include <optional>
#include <string>
#include <vector>

#include "upslope/core/dtype.h"

namespace upslope {

/// The settings that trade accuracy for time: quantisation, sparse attention and step caches. The defaults are exact.
struct Shortcuts {
  std::optional<DType> quantize{};  // The blocks' matrix products use this type: i8 or fp8.

  int64_t attention_bits = 16;
  std::string attention_dtype = "auto";  // The other choice is "fp16".
  double attention_share = 1;            // Sparse attention keeps this share of the key blocks.
  double dense_ratio = 0.2;              // Attention is not sparse in this share of the steps, at the start.
  int64_t dense_blocks = 1;              // Nor is it in this many blocks, at the start of each pass.
  int64_t exact_attention_steps = 0;     // Attention is exact in this many steps at each end of the job.

  // A step cache skips the blocks in some steps, and predicts their residual. These are four ways to choose the steps.
  double computed_share = 1;
  bool use_fbcache = false;
  bool use_teacache = false;
  bool use_magcache = false;
  std::optional<double> cache_threshold{};  // All but the fixed schedule use this threshold.
  std::optional<double> retention_ratio{};  // This share of the steps, at the start, is never skipped.
  int64_t max_skip_steps = 0;       // MagCache skips at most this many steps in a row. 0 leaves it to the table.
  std::vector<float> mag_ratios{};  // These replace the model's own MagCache table.
  std::vector<float> negative_mag_ratios{};
  int64_t cache_order = 0;  // Order 0 reuses the last residual, and order 1 extrapolates from the last two.

  int64_t negative_every = 1;  // Steps that skip the negative prompt reuse the last `cond - uncond`.

  /// Whether the step cache decides by the data, and not by a fixed schedule.
  bool has_adaptive_cache() const { return use_fbcache || use_teacache; }
  bool has_step_cache() const { return has_adaptive_cache() || use_magcache || computed_share < 1; }
  bool has_lossy_attention() const { return attention_bits == 8 || attention_dtype == "fp16" || attention_share < 1; }

  bool operator==(const Shortcuts&) const = default;
};

}  // namespace upslope
