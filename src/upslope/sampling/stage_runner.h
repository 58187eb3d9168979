#pragma once

#include <functional>
#include <map>
#include <memory>

#include "upslope/core/graph_runner.h"
#include "upslope/models/forward.h"
#include "upslope/nn/flat_layout.h"
#include "upslope/parallel/sequence_parallel.h"
#include "upslope/sampling/step_cache.h"

namespace upslope {

/// Returns the blocks of this rank's pipeline stage. The longest stage sets the pace, so the later stages get that many
/// and the first takes the rest. A model's early blocks may have far more weights for the same work.
inline Range stage_blocks(int64_t depth, const Mesh& mesh) {
  const int later = mesh.pipeline().size() - 1;
  const int64_t first = std::max<int64_t>(1, depth - (later * divide_up(depth, later + 1)));
  return mesh.is_first_stage() ? Range{0, first} : Range{first, depth - first}.share(mesh.pipeline().rank() - 1, later);
}

/// Runs this rank's pipeline stage of a denoiser's passes. It adds step caches and graph replay to a ForwardPass.
class StageRunner {
 public:
  struct Options {
    std::span<const float> timesteps;  // These are the timesteps of the whole job.
    Range steps;                       // This denoiser takes these steps.
    Shortcuts shortcuts{};
    TeaCacheFit fit{};
    bool uses_graph = false;  // The blocks are captured as a device graph.
    std::function<void()> after_block = nullptr;
    std::vector<bool> magcache{};  // This is magcache_schedule() for this runner's branch.
    /// Gets the residual [1, tokens, width] of the denoised tokens, whenever a step cache stores one.
    std::function<void(int64_t step, const Tensor&)> on_residual = nullptr;
  };

  StageRunner(std::shared_ptr<const Denoiser> denoiser, const Mesh& mesh, Options options);

  const SequenceLayout& sequence() const { return denoiser_->sequence(); }
  Range tokens_of(int pipeline_patch) const { return sequence_.tokens_of(pipeline_patch); }

  /// The first stage takes FlatLatents, and the last returns their velocity. A tensor of message_shape() passes between
  /// stages.
  Tensor run(const Tensor& input, int64_t step, int pipeline_patch);
  Shape message_shape(int pipeline_patch) const;

  bool has_graph() const { return graph_.has_graph(); }
  /// Replays another runner's graph in place of capturing one. KeptGraphs says when that gives the same result.
  void replay_graph_of(std::shared_ptr<StageRunner> other) { graph_owner_ = std::move(other); }

  /// Returns the number of passes so far in which the blocks ran.
  int64_t computed() const { return computed_; }

 private:
  nn::FlatLayout hidden_layout(Range tokens) const;
  AttentionLoss attention_loss(int64_t step) const;
  Hidden run_block(const ForwardPass& pass, int64_t index, const Hidden& hidden);
  Hidden run_blocks(const ForwardPass& pass, Hidden hidden);
  Tensor run_flat_blocks(const Tensor& hidden, const Tensor& time);
  Tensor denoised_rows(const Tensor& x) const;
  Tensor with_decision(const Tensor& x, bool computes) const;

  std::shared_ptr<const Denoiser> denoiser_;
  const Mesh* mesh_;
  Options options_;
  Tensor timestep_embeddings_;
  Range blocks_;  // This leaves out the block that a first-block cache always runs.
  SequenceParallel sequence_;
  SequenceShard shard_{};            // This is the current pass's shard.
  AttentionLoss loss_;               // This is the loss of the current step.
  std::map<int, StepCache> caches_;  // Each pipeline patch has its own step cache.
  int64_t computed_ = 0;
  GraphRunner graph_;
  std::shared_ptr<StageRunner> graph_owner_;
};

}  // namespace upslope
