#pragma once

// The ops that trade accuracy for time, stated as in op_attributes.h.

#include <bit>

#include "upslope/core/op_attributes.h"

namespace upslope::op {

/// The largest magnitude of an i8 or fp8 value.
constexpr float largest_of(DType type) { return type == DType::i8 ? 127 : 448; }

/// The widths of 8-bit rows, and of their products, are multiples of this.
constexpr int64_t quantized_multiple = 16;

/// A question, which a platform's kernel answers: has it fast products of `type`, in a model that computes in `dtype`?
struct OffersQuantized {
  static constexpr std::string_view name = "offers_quantized";
  using Tensors = Arity<0, 0>;
  DType type;
  DType dtype;
};

/// x [..., n] -> values like x in `type`, and fp32 scales [..., 1]. A row's scale is its largest magnitude over
/// largest_of(type), and its values are the nearest to x / scale.
struct Quantize {
  static constexpr std::string_view name = "quantize";
  using Tensors = Arity<1, 2>;
  DType type;
};

/// x [..., n], least? [..., 1] -> what Quantize gives in fp8, but with no scale below the least.
struct QuantizeAbove {
  static constexpr std::string_view name = "quantize_above";
  using Tensors = Arity<2, 2>;
};

/// x [batch, tokens, width], fp32 scale and shift [batch, 1, width]
///   -> what Quantize gives for layer_norm(x) * (scale_offset + scale) + shift.
struct NormQuantize {
  static constexpr std::string_view name = "norm_quantize";
  using Tensors = Arity<3, 2>;
  DType type;
  float epsilon;
  float scale_offset;
};

/// fp8 x [..., n] and its scales, fp32 line? [2] -> fp32 [..., 1]: each row's Euclidean length, times line[0], plus
/// line[1].
struct RowLengths {
  static constexpr std::string_view name = "row_lengths";
  using Tensors = Arity<3>;
};

/// x [batch, tokens, in] and its scales, weight [out, in] and its scales, bias?, gate?, residual?, y's scales?
///   -> y, as for Linear. An fp8 output has no residual, and is the nearest to that over its scales.
struct QuantizedLinear {
  static constexpr std::string_view name = "quantized_linear";
  using Tensors = Arity<8>;
  Activation activation;
  DType output;
};

/// The tokens in a block of queries and in a block of keys. The first is a multiple of the second.
struct Blocks {
  int64_t queries;
  int64_t keys;

  bool operator==(const Blocks&) const = default;
};

/// A question: is LossyAttention faster here than Attention?
struct OffersLossyAttention {
  static constexpr std::string_view name = "offers_lossy_attention";
  using Tensors = Arity<0, 0>;
  DType dtype;
  int64_t dim;
  bool eight_bit;
  float kept_share;
  Blocks blocks;
};

/// A question: is dense self-attention faster here if it computes in fp16?
struct OffersFp16Attention {
  static constexpr std::string_view name = "offers_fp16_attention";
  using Tensors = Arity<0, 0>;
  DType dtype;
  int64_t tokens;
  int64_t dim;
};

/// x [batch, tokens, heads, dim] -> the fp32 mean of each `block` of tokens, [batch, heads, blocks, dim]. The last
/// block may be short.
struct PoolTokens {
  static constexpr std::string_view name = "pool_tokens";
  using Tensors = Arity<1>;
  int64_t block;
};

/// fp32 scores [batch, heads, query blocks, key blocks] -> int32 [batch, heads, query blocks, kept]: in rising order,
/// the key blocks of the highest priority. Of equals, the earlier is kept.
struct KeepBlocks {
  static constexpr std::string_view name = "keep_blocks";
  using Tensors = Arity<1>;
  Blocks blocks;
  int64_t tokens;
  int64_t kept;

  /// The diagonal comes first. So does a short last block, which gives every block of queries equally many keys.
  constexpr int32_t priority(int64_t query_block, int64_t key_block, float score) const {
    const int64_t first = key_block * blocks.keys;
    if (first / blocks.queries == query_block || first + blocks.keys > tokens) return INT32_MAX;
    const auto bits = std::bit_cast<int32_t>(score);
    return bits < 0 ? bits ^ INT32_MAX : bits - 1;  // ordered as the floats are, and a NaN has a place too
  }
};

/// q, k and v as for Attention, kept? from KeepBlocks, least? [batch, queries, 1] -> y like q, and its scales?
/// A block of queries sees its kept keys alone. `eight_bit` allows products of 8-bit factors.
///
/// Where it `gives_fp8`, a query's heads share a scale. That is no less than the least, and may be the one that all of
/// v would have.
struct LossyAttention {
  static constexpr std::string_view name = "lossy_attention";
  using Tensors = Arity<5, 2>;
  float scale;
  bool eight_bit;
  Blocks blocks;
  bool gives_fp8 = false;
  int64_t last_key_copies = 1;  // more only where all keys are kept, in 16 bits
  bool in_fp16 = false;         // allows factors and scores in fp16

  /// How many of `keys` a query sees through `kept` blocks.
  constexpr int64_t keys_seen(int64_t keys, int64_t kept) const {
    return ((kept - 1) * blocks.keys) + ((keys - 1) % blocks.keys) + 1;
  }
};

}  // namespace upslope::op
