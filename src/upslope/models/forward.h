#pragma once

#include "upslope/models/transformer.h"

namespace upslope {

/// One pass of a denoiser over one shard, at one timestep. Generating, planning and training all run their blocks
/// through it.
struct ForwardPass {
  /// Runs one block in place of block(), for a caller that reports progress or recomputes activations.
  using RunBlock = std::function<Hidden(const ForwardPass&, int64_t index, const Hidden&)>;

  const Denoiser* denoiser;
  SequenceShard shard;
  Tensor time;

  /// `timestep_embedding` is one row of the result of Denoiser::embed_timesteps.
  static ForwardPass at(const Denoiser& denoiser, const Tensor& timestep_embedding, const SequenceShard& shard) {
    return {&denoiser, shard, denoiser.time_for(timestep_embedding, shard)};
  }

  Hidden embed(const Latents& patches) const;
  Hidden block(int64_t index, const Hidden& hidden) const;
  Hidden blocks(Range indices, Hidden hidden, const RunBlock& run_block = nullptr) const;
  Latents head(const Hidden& hidden) const;

  /// Runs the embedding, all blocks and the head.
  Latents operator()(const Latents& patches, const RunBlock& run_block = nullptr) const;
};

/// Predicts the velocity of whole latents at one timestep, on one rank, as a transformer's `forward` does in diffusers.
Latents forward(const Denoiser& denoiser, const LatentSpecs& specs, const Latents& latents, float timestep);

/// Convert whole latents to patches in their specs' token order, and back. patchify broadcasts each tensor to its
/// spec's shape, and skips a spec that has no tensor.
Latents patchify(const Latents& latents, const LatentSpecs& specs);
Latents unpatchify(const Latents& patches, const LatentSpecs& specs);

/// Selects the shard's tokens from the whole sequence's patches.
Latents patches_of(const SequenceShard& shard, const Latents& patches);

}  // namespace upslope
