#pragma once

// The ops of an expert layer, stated as in op_attributes.h. A token has a copy for each of its slots, and the copies
// become rows that are sorted by expert.

#include <span>

#include "upslope/core/op_attributes.h"
#include "upslope/core/stream.h"
#include "upslope/core/tensor.h"

namespace upslope::op {

/// fp32 logits [tokens, experts] -> int32 ids and fp32 probabilities [tokens, slots]: the largest of their softmax, in
/// falling order. Of equals, the earlier comes first, and a NaN comes last.
struct TopExperts {
  static constexpr std::string_view name = "top_experts";
  using Tensors = Arity<1, 2>;
  int64_t slots;
  bool renormalizes;
};

/// A question: has the platform a kernel for RouteTokens? Otherwise the host sorts the copies.
struct OffersRouting {
  static constexpr std::string_view name = "offers_routing";
  using Tensors = Arity<0, 0>;
};

/// A question: is the stream taking its work down as a graph?
struct IsCapturing {
  static constexpr std::string_view name = "is_capturing";
  using Tensors = Arity<0, 0>;
  Stream* stream;
};

/// int32 ids [tokens, slots], u8 active? [tokens] -> all in int32:
///   places   [tokens, slots]  each copy's row; `rows` where it has none, and -1 where its id is out of range
///   sources  [rows]           each row's token
///   counts   [experts]        the copies that name each expert
///   ends     [experts]        where each expert's rows end
///   report   [2]              how many copies came after the last row, and whether an id is out of range
struct RouteTokens {
  static constexpr std::string_view name = "route_tokens";
  using Tensors = Arity<2, 5>;
  int64_t experts;
  int64_t rows;
};

/// x [rows, width] -> i8 values like x, and fp32 scales [rows]: a row's peak, its largest magnitude, over 127.
struct QuantizeRows {
  static constexpr std::string_view name = "quantize_rows";
  using Tensors = Arity<1, 2>;
  /// A lower peak counts as this one in the values, so that a row of zeros gives zeros.
  static constexpr float least_peak = 0x1p-118F;
  /// Tokens round x / scale with ties away from zero. Other rows round x * (127 / peak) with ties to even.
  bool are_tokens;
};

/// values [n, width] of any type, fp32 scales? [n], int32 indices [rows] -> those rows of both.
struct TakeRows {
  static constexpr std::string_view name = "take_rows";
  using Tensors = Arity<3, 2>;
};

/// One matrix of each of some neighbouring experts.
struct ExpertStack {
  /// FRACTAL_NZ cuts a matrix into strips of columns, and pads its rows to whole blocks.
  static constexpr int64_t strip_bytes = 32;
  static constexpr int64_t block_rows = 16;

  Tensor weights;  // [experts, depth, width], or [experts, strips, blocks, block_rows, strip]. Contiguous if i8
  Tensor scales;   // fp32 [experts, width], with i8 weights

  int64_t experts() const { return weights.size(0); }
  bool is_fractal() const { return weights.rank() == 5; }
};

/// Where an expert's i8 weights lie, in either format.
struct ByteLayout {
  int64_t row_stride;
  int64_t strip_stride;

  explicit ByteLayout(const ExpertStack& stack)
      : row_stride(stack.weights.size(-1)),
        strip_stride(ExpertStack::strip_bytes *
                     (stack.is_fractal() ? stack.weights.size(2) * ExpertStack::block_rows : 1)) {}

  constexpr int64_t offset(int64_t row, int64_t column) const {
    return (column / ExpertStack::strip_bytes * strip_stride) + (row * row_stride) +
           (column % ExpertStack::strip_bytes);
  }
};

/// x [rows, depth], fp32 scales? [rows], int32 ends [experts] -> y [rows, width]: each expert's rows times its matrix.
/// With i8 factors, a sum is exact, and y = fp16(sum * the column's scale) * the row's scale. Floating factors have no
/// scales, and run composed. Rows past the last end are not written.
struct ExpertProduct {
  static constexpr std::string_view name = "expert_product";
  using Tensors = Arity<3>;
  std::span<const ExpertStack> stacks;  // all of one shape and one set of strides
  std::span<const int32_t> known_ends;  // empty where only the device has them, as after RouteTokens
  int64_t width;
  /// Gives silu(min(gate, limit)) * clamp(up, -limit, limit), where the gate is the first half of the columns.
  bool is_gated;
  float limit;
  DType output;  // fp32 if it is gated and i8
};

/// rows [n, width], int32 places and fp32 weights [tokens, slots] -> y [tokens, width]: each token's weighted rows,
/// summed in fp32 in the order of its slots. The place `blank` adds nothing, and if there is such a row it is zero.
/// A place of -1 gives NaN.
struct CombineRows {
  static constexpr std::string_view name = "combine_rows";
  using Tensors = Arity<3>;
  int64_t blank;
};

/// A question: has the user named a vendor's operator for FusedExperts?
struct OffersFusedExperts {
  static constexpr std::string_view name = "offers_fused_experts";
  using Tensors = Arity<0, 0>;
};

/// x [tokens, width], int32 ids and fp32 weights [tokens, slots] -> y like x: the whole layer, with its transfers.
/// Every rank has as many tokens, and takes all rows that come to it. The stacks are i8 and fractal, with no padding.
struct FusedExperts {
  static constexpr std::string_view name = "fused_experts";
  using Tensors = Arity<3>;
  std::span<const ExpertStack> first;
  std::span<const ExpertStack> second;
  const char* group;  // Communicator::vendor_name()
  int64_t most_rows;  // that any rank takes
};

}  // namespace upslope::op
