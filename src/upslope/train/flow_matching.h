#pragma once

#include <deque>

#include "upslope/models/forward.h"
#include "upslope/ops/tape.h"
#include "upslope/train/activation_offloader.h"
#include "upslope/train/block_attention.h"
#include "upslope/train/data/latent_statistics.h"
#include "upslope/train/loader.h"

namespace upslope::train {

/// The loss of flow matching (Lipman et al. 2023): at (1 - sigma) * latents + sigma * noise, the mean squared error of
/// the transformer's velocity against noise - latents. Each rank of `group` takes a shard of the tokens.
class FlowMatching {
 public:
  FlowMatching(const Model& model, Placement placement, Communicator& group, const TrainingConfig& config,
               Residency residency);

  /// Returns this rank's share of `weight` times the loss, as a tensor [1]. If there is a tape, the gradient goes to
  /// whatever that watches.
  Tensor loss(const TransformerModel& transformer, const Example& example, float sigma, float weight, Tape* tape);

 private:
  Recompute recompute_for(const Denoiser& denoiser) const;
  Conditioning conditioning_of(const Example& example) const;
  /// Returns the patches of the whole clip, and those of its noise.
  std::pair<Latents, Latents> clean_and_noise(const Example& example, const LatentSpecs& specs) const;
  Hidden run_block(ForwardPass pass, int64_t index, const Hidden& hidden, Recompute recompute,
                   std::deque<BlockAttention>& attentions);

  const Model* model_;
  Placement placement_;
  Communicator* group_;
  Recompute recompute_;
  bool keeps_products_;
  ActivationOffloader offloader_;
  LatentStatistics statistics_;
  HostConditioning dropped_caption_;
};

}  // namespace upslope::train
