#pragma once

#include <functional>

#include "upslope/core/communicator.h"
#include "upslope/parallel/attention_strategy.h"

namespace upslope {

/// Returns the number of rounds into which the heads are split, so that one round's all-to-all overlaps another's
/// attention.
inline int64_t ulysses_rounds(int64_t heads, int ranks) { return std::clamp<int64_t>(heads / ranks, 1, 3); }

/// Attention for some of the heads, over all tokens.
using AttendHeads = std::function<Tensor(const Qkv&, Range heads)>;

/// Ulysses (Jacobs et al. 2023). Each rank holds all heads of its own tokens, which `lengths` counts. An all-to-all
/// gives it all tokens of a few heads, `attend` runs on those, and a second all-to-all returns the results. Under a
/// tape, each rank must have at least one token and one head.
Tensor ulysses_attention(Communicator& group, std::span<const int64_t> lengths, const Qkv& qkv, const Tensor& into,
                         const AttendHeads& attend);

}  // namespace upslope
