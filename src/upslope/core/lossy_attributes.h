#pragma once

// The quantised and sparse ops, which trade accuracy for speed, in the notation of op_attributes.h.

#include <bit>

#include "upslope/core/op_attributes.h"

namespace upslope::op {

/// The largest magnitude of an i8 or fp8 value.
constexpr float largest_of(DType type) { return type == DType::i8 ? 127 : 448; }

/// The widths of 8-bit rows, and of their products, are multiples of this.
constexpr int64_t quantized_multiple = 16;

/// Asks whether the device has fast matmuls in `type`, for a model that computes in `dtype`. As for every op named
/// Offers..., the platform's kernel returns the answer.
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

/// x [..., n] -> Quantize's results in i8, after each `group` of values along a row has been multiplied by ConvRot's
/// Hadamard matrix, as in decode::rotate_groups.
struct RotateQuantize {
  static constexpr std::string_view name = "rotate_quantize";
  using Tensors = Arity<1, 2>;
  int64_t group;
};

/// x [..., n], least? [..., 1] -> Quantize's results in fp8, but no row's scale is below `least`.
struct QuantizeAbove {
  static constexpr std::string_view name = "quantize_above";
  using Tensors = Arity<2, 2>;
};

/// x [batch, tokens, width], fp32 scale and shift [batch, 1, width]
///   -> what Quantize gives for layer_norm(x) * (scale_offset + scale) + shift, or for rms_norm(x) * scale + shift
///   where `centres` is false. If `rotation` is not 0, it is what RotateQuantize gives for groups of that size.
struct NormQuantize {
  static constexpr std::string_view name = "norm_quantize";
  using Tensors = Arity<3, 2>;
  DType type;
  float epsilon;
  float scale_offset;
  bool centres = true;
  int64_t rotation = 0;
};

/// fp8 x [..., n] and its scales, fp32 line? [2] -> fp32 [..., 1]: each row's Euclidean length, times line[0], plus
/// line[1].
struct RowLengths {
  static constexpr std::string_view name = "row_lengths";
  using Tensors = Arity<3>;
};

/// x [batch, tokens, in] and its scales, weight [out, in] and its scales, bias?, gate?, residual?, y's scales?
///   -> y, as for Linear. An fp8 output takes no residual, and is the nearest value to the result over y's scales.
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

  /// Returns how many consecutive keys one mean stands in for, where their block is skipped.
  constexpr int64_t pooled_keys() const { return keys / 4; }
  /// Returns how many of `tokens` keys are in `kept` blocks. A short last block is always one of those.
  constexpr int64_t keys_seen(int64_t tokens, int64_t kept) const {
    return ((kept - 1) * keys) + ((tokens - 1) % keys) + 1;
  }

  bool operator==(const Blocks&) const = default;
};

/// Asks whether LossyAttention, or SparseAttention for a share below 1, is faster than Attention on this device.
struct OffersLossyAttention {
  static constexpr std::string_view name = "offers_lossy_attention";
  using Tensors = Arity<0, 0>;
  DType dtype;
  int64_t dim;
  bool eight_bit;
  float kept_share;
  Blocks blocks;
};

/// Asks whether dense self-attention is faster on this device if it computes in fp16.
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

/// fp32 scores [batch, heads, query blocks, key blocks] -> int32 [batch, heads, query blocks, kept]: the key blocks of
/// the highest priority, in ascending order. Ties go to the earlier block.
struct KeepBlocks {
  static constexpr std::string_view name = "keep_blocks";
  using Tensors = Arity<1>;
  Blocks blocks;
  int64_t tokens;
  int64_t kept;

  /// Diagonal blocks have the highest priority. So has a short last block, which gives every block of queries the same
  /// number of keys.
  constexpr int32_t priority(int64_t query_block, int64_t key_block, float score) const {
    const int64_t first = key_block * blocks.keys;
    if (first / blocks.queries == query_block || first + blocks.keys > tokens) return INT32_MAX;
    const auto bits = std::bit_cast<int32_t>(score);
    return bits < 0 ? bits ^ INT32_MAX : bits - 1;  // These sort as the floats do, and NaN is ordered too.
  }
};

/// kept from KeepBlocks -> int32 [batch, heads, query blocks, key_blocks - kept]: the other blocks, in ascending order.
struct SkippedBlocks {
  static constexpr std::string_view name = "skipped_blocks";
  using Tensors = Arity<1>;
  int64_t key_blocks;
};

/// q, k and v as for Attention, least? [batch, queries, 1] -> y like q, and its scales?
/// `eight_bit` allows the matmuls to run in 8 bits.
///
/// With `gives_fp8`, all heads of a query share a scale. That scale is at least `least`, and may be as large as the
/// scale of the whole of v.
struct LossyAttention {
  static constexpr std::string_view name = "lossy_attention";
  using Tensors = Arity<4, 2>;
  float scale;
  bool eight_bit;
  bool gives_fp8 = false;
  int64_t last_key_copies = 1;  // This may exceed 1 only for dense attention in 16 bits.
  bool in_fp16 = false;         // Allows the matmuls and the scores to be in fp16.
};

/// q, k and v of one shape, kept from KeepBlocks -> y like q, and the fp32 log-sum-exp [batch, heads, queries].
/// A block of queries attends to its kept blocks of keys alone. SparseAttention is composed of this.
struct KeptAttention {
  static constexpr std::string_view name = "kept_attention";
  using Tensors = Arity<4, 2>;
  float scale;
  Blocks blocks;
};

/// q, k and v of one shape, kept from KeepBlocks, key_means from PoolTokens{blocks.pooled_keys()} of k, least?
///   -> y like q, and its scales?
/// A block of queries attends to its kept blocks of keys. In the same softmax, each run of pooled_keys() keys in any
/// other block counts as that many copies of its mean key and its mean value, as in Sol-Attn. `eight_bit`, `gives_fp8`
/// and `least` are as for LossyAttention.
struct SparseAttention {
  static constexpr std::string_view name = "sparse_attention";
  using Tensors = Arity<6, 2>;
  float scale;
  bool eight_bit;
  Blocks blocks;
  bool gives_fp8 = false;
};

}  // namespace upslope::op
