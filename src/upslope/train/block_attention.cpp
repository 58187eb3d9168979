#include "upslope/train/block_attention.h"

#include <cmath>

#include "upslope/core/copy.h"
#include "upslope/ops/masked_attention.h"
#include "upslope/ops/tape.h"
#include "upslope/parallel/ulysses.h"

namespace upslope::train {
namespace {

void backward_of_kept_attention(BackwardContext& ctx) {
  const Qkv qkv{ctx.input(0), ctx.input(1), ctx.input(2)};
  const op::MaskedAttention how{.scale = 1 / std::sqrt(static_cast<float>(qkv[0].size(-1)))};
  const Qkv gradients = attention_backward(ctx.gradient(), qkv, ctx.output(0), ctx.input(3), how,
                                           {ctx.place(0), ctx.place(1), ctx.place(2)});
  for (size_t i = 0; i < gradients.size(); ++i) ctx.give(i, gradients[i]);
}

}  // namespace

SequenceShard BlockAttention::shard() {
  return {sequence_, tokens_of(group_->rank()),
          [this](Range scope) -> AttentionStrategy& { return scopes_.try_emplace(scope, *this, scope).first->second; }};
}

BlockAttention::Scoped::Scoped(BlockAttention& block, Range scope) : block_(&block) {
  for (int rank = 0; rank < block.group_->size(); ++rank) lengths_.push_back(block.tokens_of(rank).within(scope).count);
}

AttentionStrategy& BlockAttention::Scoped::with_prefix(const KvPrefix& prefix) {
  prefix_ = prefix;
  return *this;
}

Tensor BlockAttention::Scoped::attend(const Qkv& qkv, const Tensor& into) {
  const KvPrefix prefix = std::exchange(prefix_, {});
  const auto after_prefix = [&](Qkv own, Range heads) {
    for (size_t i = 0; i < prefix.size() && prefix[i]; ++i)
      own[i + 1] = concatenate(std::array{heads.of(prefix[i], 2), own[i + 1]}, 1);
    return own;
  };
  if (lengths_.size() == 1) return block_->attend_locally(after_prefix(qkv, {0, qkv[0].size(2)}), into);
  return ulysses_attention(*block_->group_, lengths_, qkv, into, [&](const Qkv& gathered, Range heads) {
    return block_->attend_locally(after_prefix(gathered, heads), {});
  });
}

Tensor BlockAttention::attend_locally(const Qkv& qkv, const Tensor& into) {
  if (!keeps_results_) return attention(qkv[0], qkv[1], qkv[2], {.into = into});
  Tensor y = kept_attention(qkv);
  if (!into) return y;
  copy(y, into);
  return into;
}

Tensor BlockAttention::kept_attention(const Qkv& qkv) {
  const auto& [q, k, v] = qkv;
  if (!Tape::is_recomputing()) {
    const auto results = attention_with_log_sum_exp(q, k, v);
    for (const Tensor& result : results) kept_.add(result);
    return results[0];
  }
  const Tensor y = kept_.take_next();
  const Tensor log_sum_exp = kept_.take_next();
  if (Tape* tape = Tape::following({q, k, v}))
    tape->record(std::array{q, k, v, log_sum_exp}, {&y, 1}, ~0U, backward_of_kept_attention);
  return y;
}

}  // namespace upslope::train
