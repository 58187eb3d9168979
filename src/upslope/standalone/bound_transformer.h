#pragma once

#include "upslope/sampling/stage_runner.h"
#include "upslope/standalone/standalone_transformer.h"

namespace upslope {

/// A StandaloneTransformer that is set up for one conditioning and size, and whose passes another program's sampler
/// asks for by their timesteps.
///
/// A timestep of the schedule tells its step, so these passes run as a job's do: on embeddings that were computed all
/// at once, with a step cache, and perhaps as a graph. Any other pass runs alone, and so does a step's second.
class BoundTransformer {
 public:
  /// `latents` is [1, channels, frames, height, width]. The `timesteps` of `settings` are the schedule, which may be
  /// empty. A graph keeps a pass's memory for itself, so a caller that binds many at once turns `may_use_graph` off.
  BoundTransformer(std::shared_ptr<const StandaloneTransformer> loaded, const Conditioning& conditioning,
                   const Shape& latents, Settings settings, bool may_use_graph, Listener& listener);
  BoundTransformer(const BoundTransformer&) = delete;
  BoundTransformer& operator=(const BoundTransformer&) = delete;
  ~BoundTransformer();

  /// Writes the whole velocity on every rank, and does not wait for the device.
  void predict(const Tensor& latents, float timestep, const Tensor& velocity);

  /// Returns the number of passes so far in which the blocks ran.
  int64_t computed() const { return computed_; }

 private:
  /// Returns the first step from `first` on that has this timestep.
  std::optional<int64_t> find_step(float timestep, int64_t first) const;
  /// Returns the runner of a pass, and the pass's step among that runner's timesteps.
  std::pair<StageRunner*, int64_t> runner_for(float timestep);
  std::unique_ptr<StageRunner> make_runner(std::span<const float> timesteps, int64_t first) const;

  std::shared_ptr<const StandaloneTransformer> loaded_;
  Settings settings_;
  LatentSpec latents_;
  std::shared_ptr<const Denoiser> denoiser_;
  bool uses_graph_ = false;

  std::unique_ptr<StageRunner> scheduled_;
  int64_t step_ = -1;  // This is the last step that `scheduled_` took.
  std::unique_ptr<StageRunner> alone_;
  float timestep_alone_ = 0;
  int64_t computed_ = 0;
};

}  // namespace upslope
