#pragma once

#include <memory>
#include <span>

#include "upslope/models/conditioning.h"
#include "upslope/models/latents.h"
#include "upslope/options/settings.h"

namespace upslope {

/// The hidden states that pass from block to block: tensors [1, tokens, width] in the model's type. Most models have
/// one.
using Hidden = std::vector<Tensor>;

/// A transformer that is set up for one prompt and size. It predicts the latents' velocity through an embedding, a
/// stack of blocks and a head. It has no loop over the blocks: ForwardPass has that.
///
/// Each call is for one shard of the sequence, so a model is written once for any number of ranks.
class Denoiser {
 public:
  virtual ~Denoiser() = default;

  virtual int64_t depth() const = 0;
  virtual int64_t width() const = 0;
  virtual const SequenceLayout& sequence() const = 0;
  virtual std::vector<Shape> hidden_shapes(const SequenceShard& shard) const {
    return {{1, shard.tokens.count, width()}};
  }

  /// Computes all that the blocks and the head derive from the timestep, with a row for each timestep. A job embeds all
  /// of its timesteps at once, before the first step.
  virtual Tensor embed_timesteps(std::span<const float> timesteps) const = 0;
  /// Converts one row of embed_timesteps() to the `time` that block() and head() take. A model overrides this if its
  /// tokens have different timesteps.
  virtual Tensor time_for(const Tensor& timestep_embedding, const SequenceShard& /*shard*/) const {
    return timestep_embedding;
  }

  /// `patches` holds the shard's tokens of each denoised segment, as nn::patchify lays them out.
  virtual Hidden embed(const Latents& patches, const SequenceShard& shard) const = 0;
  virtual Hidden block(int64_t index, const Hidden& hidden, const Tensor& time, const SequenceShard& shard) const = 0;
  /// Returns the velocity, in the layout of embed()'s `patches`.
  virtual Latents head(const Hidden& hidden, const Tensor& time, const SequenceShard& shard) const = 0;

  /// Returns the tensor whose change from step to step TeaCache measures. `embedded` is the result of embed().
  virtual Tensor teacache_signal(const Tensor& timestep_embedding, const Hidden& /*embedded*/,
                                 const SequenceShard& /*shard*/) const {
    return timestep_embedding;
  }
};

/// A transformer's weights on a device.
class TransformerModel {
 public:
  virtual ~TransformerModel() = default;

  /// Computes whatever is the same at every step, such as the rotary table and cross-attention's keys and values. The
  /// denoiser must not outlive this. A graph of its blocks may be replayed for another prompt, so they may depend on
  /// the conditioning only through the sequence and the tensors that are made here.
  virtual std::unique_ptr<Denoiser> bind(const Conditioning& conditioning, const LatentSpecs& latents,
                                         const Settings& settings) const = 0;
};

}  // namespace upslope
