#pragma once

#include "upslope/core/error.h"
#include "upslope/ops/attention.h"
#include "upslope/ops/quantized.h"
#include "upslope/parallel/range.h"

namespace upslope {

/// Queries, keys and values: [1, tokens, heads, dim].
using Qkv = std::array<Tensor, 3>;

/// The cached keys and values of tokens that come before a sequence, and that do not attend to it. Every
/// sequence-parallel rank holds all of them.
using KvPrefix = std::array<Tensor, 2>;

/// How a rank's queries attend to the keys of the whole sequence. A model passes q, k and v for the tokens that it
/// holds, with RoPE already applied at their global positions, and optionally a tensor for the result.
class AttentionStrategy {
 public:
  virtual ~AttentionStrategy() = default;
  virtual Tensor attend(const Qkv& qkv, const Tensor& into) = 0;
  /// Returns the result in fp8, with the heads concatenated: [1, tokens, heads * dim].
  virtual Quantized attend_in_fp8(const Qkv& qkv, const Fp8Place& place) {
    return quantize_to_fp8(attend(qkv, {}).flatten(2, 3), place);
  }
  /// Makes the next call attend to `prefix` too.
  virtual AttentionStrategy& with_prefix(const KvPrefix& /*prefix*/) {
    throw ArgumentError("this attention takes no cached prefix");
  }
};

}  // namespace upslope
