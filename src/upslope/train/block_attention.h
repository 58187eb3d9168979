#pragma once

#include <map>

#include "upslope/core/communicator.h"
#include "upslope/ops/kept_results.h"
#include "upslope/parallel/sequence.h"

namespace upslope::train {

/// The self-attention of one block in training, with Ulysses across the ranks of a group.
///
/// For selective activation recomputation it keeps its outputs, and the block's second run only records them on the
/// tape. They take only as much memory as the block's input, but on a long clip most of its time.
class BlockAttention {
 public:
  BlockAttention(Communicator& group, const SequenceLayout& sequence, bool keeps_results)
      : group_(&group), sequence_(&sequence), keeps_results_(keeps_results) {}
  BlockAttention(const BlockAttention&) = delete;
  BlockAttention& operator=(const BlockAttention&) = delete;
  ~BlockAttention() = default;

  /// Returns this rank's shard of the sequence, which attends through this object.
  SequenceShard shard();

  /// Each attention output is kept here, followed by its log-sum-exp.
  KeptResults& kept() { return kept_; }

 private:
  class Scoped final : public AttentionStrategy {
   public:
    Scoped(BlockAttention& block, Range scope);

    Tensor attend(const Qkv& qkv, const Tensor& into) override;
    AttentionStrategy& with_prefix(const KvPrefix& prefix) override;

   private:
    BlockAttention* block_;
    std::vector<int64_t> lengths_;  // Each rank has this many of the scope's tokens.
    KvPrefix prefix_;
  };

  Range tokens_of(int rank) const { return sequence_->all().share(rank, group_->size(), sequence_->grain); }
  Tensor attend_locally(const Qkv& qkv, const Tensor& into);
  Tensor kept_attention(const Qkv& qkv);

  Communicator* group_;
  const SequenceLayout* sequence_;
  bool keeps_results_;
  KeptResults kept_;
  std::map<Range, Scoped> scopes_;
};

}  // namespace upslope::train
