#pragma once

#include <map>

#include "upslope/ops/lossy_attention.h"
#include "upslope/parallel/mesh.h"
#include "upslope/parallel/sequence.h"

namespace upslope {

/// Pass this instead of a pipeline patch's index to mean all of a rank's tokens at once.
inline constexpr int whole_sequence = -1;

/// Splits a sequence's tokens across ranks, and gives each shard its attention. That runs Ulysses' all-to-all, adds
/// PipeFusion's KV cache, and then runs ring attention.
///
/// PipeFusion (Fang et al. 2024) splits each rank's tokens further, into pipeline patches. A patch's queries see the
/// keys and values that the other patches last left in the KV cache.
class SequenceParallel {
 public:
  SequenceParallel(const Mesh& mesh, const SequenceLayout& layout) : mesh_(&mesh), layout_(&layout) {}
  SequenceParallel(const SequenceParallel&) = delete;
  SequenceParallel& operator=(const SequenceParallel&) = delete;
  ~SequenceParallel() = default;

  /// Returns this rank's tokens in a pipeline patch.
  Range tokens_of(int pipeline_patch) const { return range_of(mesh_->sequence_rank(), pipeline_patch); }
  /// Returns the shard for a pass that is about to begin. Every pass must call attention in the same order.
  SequenceShard begin(int pipeline_patch, const AttentionLoss& loss);
  /// Changes the loss for the rest of the pass.
  void set_loss(const AttentionLoss& loss) { loss_ = loss; }

 private:
  /// Attention among the tokens of `scope`.
  class ScopedAttention final : public AttentionStrategy {
   public:
    ScopedAttention(const SequenceParallel& sequence, Range scope) : sequence_(&sequence), scope_(scope) {}

    void rewind() { next_ = 0; }
    Tensor attend(const Qkv& qkv, const Tensor& into) override;
    Quantized attend_in_fp8(const Qkv& qkv, const Fp8Place& place) override;
    AttentionStrategy& with_prefix(const KvPrefix& prefix) override {
      prefix_ = prefix;
      return *this;
    }

   private:
    Range range_of(int ring_rank, int ulysses_rank, int pipeline_patch) const;
    Range all_of(int ring_rank) const;
    AttentionLoss loss() const;
    Qkv with_kv_cache(const Qkv& qkv);
    Tensor attend_gathered(const Qkv& qkv, const KvPrefix& prefix, const Tensor& into);

    const SequenceParallel* sequence_;
    Range scope_;
    std::vector<std::array<Tensor, 2>> kv_cache_;  // There is one entry for each attention call in a pass.
    size_t next_ = 0;
    KvPrefix prefix_;
  };

  Range range_of(int sequence_rank, int pipeline_patch) const;

  const Mesh* mesh_;
  const SequenceLayout* layout_;
  int pipeline_patch_ = whole_sequence;
  AttentionLoss loss_;
  std::map<Range, ScopedAttention> attentions_;
};

}  // namespace upslope
