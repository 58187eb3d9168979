#pragma once

#include "upslope/core/communicator.h"
#include "upslope/models/model.h"

namespace upslope {

/// Returns how many steps a share of `steps` reaches into.
int64_t steps_in_share(double share, int64_t steps);

/// Whether a step is among the `share` of `steps` that are computed: a run at the start, where the result changes
/// fastest, and then evenly spaced ones up to the last. That run covers at least `retention_ratio` of the steps.
bool is_scheduled(int64_t step, int64_t steps, double share, double retention_ratio = 0);

/// Returns in how many of a job's steps the prompt's pass runs the blocks. An adaptive cache counts as skipping none.
int64_t computed_steps(const Model& model, const Settings& settings);

/// Keeps the residual that the blocks added to a shard in earlier steps, so that a later step can skip them. It serves
/// the fixed schedule, MagCache, the first-block cache and TeaCache.
class StepCache {
 public:
  /// `magcache` is the result of magcache_schedule().
  StepCache(Shortcuts shortcuts, TeaCacheFit fit, std::vector<bool> magcache, int64_t steps);

  /// Returns whether the fixed schedule, or MagCache's, runs the blocks in this step.
  bool is_due(int64_t step) const;
  /// Returns whether `signal` has changed enough that the blocks must run. Each rank of `group` holds a shard of the
  /// signal, and all get the same answer.
  bool is_due(int64_t step, const Tensor& signal, Communicator& group);

  void store(int64_t step, const Tensor& residual);
  Tensor predict(int64_t step) const;

 private:
  Shortcuts shortcuts_;
  TeaCacheFit fit_;
  std::vector<bool> magcache_;
  int64_t steps_;

  Tensor signal_;
  double drift_ = 0;

  int64_t step_ = 0;
  Tensor residual_;
  Tensor slope_;
};

}  // namespace upslope
