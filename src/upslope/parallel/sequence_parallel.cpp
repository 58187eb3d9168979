#include "upslope/parallel/sequence_parallel.h"

#include <utility>

#include "upslope/core/copy.h"
#include "upslope/parallel/ring.h"
#include "upslope/parallel/ulysses.h"

namespace upslope {
namespace {

/// The prefix's keys go last, so that a query's own key stays on the diagonal, which sparse attention always keeps.
Qkv with_keys_of(const KvPrefix& prefix, const Qkv& qkv) {
  if (!prefix[0]) return qkv;
  return {qkv[0], concatenate(std::array{qkv[1], prefix[0]}, 1), concatenate(std::array{qkv[2], prefix[1]}, 1)};
}

}  // namespace

Range SequenceParallel::range_of(int sequence_rank, int pipeline_patch) const {
  const ParallelConfig& parallel = mesh_->parallel();
  if (pipeline_patch == whole_sequence) return layout_->share(sequence_rank, parallel.sequence());
  return layout_->share(sequence_rank, parallel.sequence(), pipeline_patch, parallel.pipeline_patches);
}

SequenceShard SequenceParallel::begin(int pipeline_patch, const AttentionLoss& loss) {
  pipeline_patch_ = pipeline_patch;
  loss_ = loss;
  for (auto& [scope, attention] : attentions_) attention.rewind();
  return {layout_, tokens_of(pipeline_patch), [this](Range scope) -> AttentionStrategy& {
            return attentions_.try_emplace(scope, *this, scope).first->second;
          }};
}

Range SequenceParallel::ScopedAttention::range_of(int ring_rank, int ulysses_rank, int pipeline_patch) const {
  return sequence_->range_of((ring_rank * sequence_->mesh_->parallel().ulysses) + ulysses_rank, pipeline_patch)
      .within(scope_);
}

Range SequenceParallel::ScopedAttention::all_of(int ring_rank) const {
  const int64_t first = range_of(ring_rank, 0, whole_sequence).first;
  return {first, range_of(ring_rank, sequence_->mesh_->parallel().ulysses - 1, whole_sequence).end() - first};
}

// Every token needs the text, and no mean can stand in for words, so attention that includes a text is never sparse.
AttentionLoss SequenceParallel::ScopedAttention::loss() const {
  AttentionLoss loss = sequence_->loss_;
  for (const Segment& segment : sequence_->layout_->segments) {
    if (segment.name == "text" && sequence_->layout_->of(segment.name).within(scope_).count > 0) loss.kept_share = 1;
  }
  return loss;
}

Tensor SequenceParallel::ScopedAttention::attend(const Qkv& qkv, const Tensor& into) {
  const Mesh& mesh = *sequence_->mesh_;
  Communicator& group = mesh.ulysses();
  const KvPrefix prefix = std::exchange(prefix_, {});
  if (group.size() == 1) return attend_gathered(qkv, prefix, into);
  std::vector<int64_t> lengths(static_cast<size_t>(group.size()));
  for (int rank = 0; rank < group.size(); ++rank)
    lengths[rank] = range_of(mesh.ring().rank(), rank, sequence_->pipeline_patch_).count;
  return ulysses_attention(group, lengths, qkv, into, [&](const Qkv& gathered, Range heads) {
    return attend_gathered(gathered, {heads.of(prefix[0], 2), heads.of(prefix[1], 2)}, {});
  });
}

// Results that come from other ranks, or are merged around the ring, are quantised in a separate pass.
Quantized SequenceParallel::ScopedAttention::attend_in_fp8(const Qkv& qkv, const Fp8Place& place) {
  if (sequence_->mesh_->parallel().sequence() > 1 || qkv[0].count() == 0)
    return AttentionStrategy::attend_in_fp8(qkv, place);
  const auto [q, k, v] = with_keys_of(std::exchange(prefix_, {}), with_kv_cache(qkv));
  return attention_in_fp8(q, k, v, loss(), place);
}

Qkv SequenceParallel::ScopedAttention::with_kv_cache(const Qkv& qkv) {
  const Mesh& mesh = *sequence_->mesh_;
  if (mesh.parallel().pipeline_patches == 1) return qkv;
  const auto& [q, k, v] = qkv;
  const Range all = all_of(mesh.ring().rank());
  if (next_ == kv_cache_.size()) {
    const Spec spec{k.shape().with(1, all.count), k.dtype()};
    kv_cache_.push_back({Tensor(spec, k.device()), Tensor(spec, k.device())});
  }
  const auto& [keys, values] = kv_cache_[next_++];
  Range fresh;
  for (int rank = 0; rank < mesh.parallel().ulysses; ++rank) {
    const Range place = range_of(mesh.ring().rank(), rank, sequence_->pipeline_patch_).within(all);
    fresh = {fresh.end(), place.count};
    copy(fresh.of(k, 1), place.of(keys, 1));
    copy(fresh.of(v, 1), place.of(values, 1));
  }
  return {q, keys, values};
}

Tensor SequenceParallel::ScopedAttention::attend_gathered(const Qkv& qkv, const KvPrefix& prefix, const Tensor& into) {
  Communicator& ring = sequence_->mesh_->ring();
  // Each rank of a ring adds an equal share of the prefix to its keys, since a hop lasts as long as its longest.
  const auto share_of = [&](int rank) { return Range{0, prefix[0] ? prefix[0].size(1) : 0}.share(rank, ring.size()); };
  const Range own = share_of(ring.rank());
  const Qkv all = with_keys_of({own.of(prefix[0], 1), own.of(prefix[1], 1)}, with_kv_cache(qkv));
  if (ring.size() > 1) {
    std::vector<int64_t> lengths(static_cast<size_t>(ring.size()));
    for (int rank = 0; rank < ring.size(); ++rank) lengths[rank] = all_of(rank).count + share_of(rank).count;
    return ring_attention(ring, lengths, all, into);
  }
  const auto& [q, k, v] = all;
  const bool is_exact = q.count() == 0 || loss().is_exact();
  return is_exact ? attention(q, k, v, {.into = into}) : lossy_attention(q, k, v, loss(), into);
}

}  // namespace upslope
