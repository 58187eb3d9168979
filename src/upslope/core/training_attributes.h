#pragma once

// The ops that training adds, in the notation of op_attributes.h. All but packed attention have composed forms. `dy` is
// the gradient of `y`.

#include <vector>

#include "upslope/core/op_attributes.h"
#include "upslope/core/shape.h"

namespace upslope::op {

/// x [batch, rows, width], factor? like x -> the fp32 sums of x * factor over the rows, [batch, 1, width].
struct ColumnSum {
  static constexpr std::string_view name = "column_sum";
  using Tensors = Arity<2>;
};

/// a [m, k], b [k, n], fp32 sums [m, n] -> sums + a b. The output may alias `sums`.
struct AddProduct {
  static constexpr std::string_view name = "add_product";
  using Tensors = Arity<3>;
};

/// x [..., in], weight [out, in], bias? [out] -> gelu_tanh(z), and z = linear(x, weight, bias) for the backward.
struct LinearGelu {
  static constexpr std::string_view name = "linear_gelu";
  using Tensors = Arity<3, 2>;
};

/// x [batch, tokens, width], fp32 gate [batch, 1, width], residual? like x -> residual + gate * x
struct GatedAdd {
  static constexpr std::string_view name = "gated_add";
  using Tensors = Arity<3>;
};

/// x and residual [..., width], fp32 weight [width] -> rms_norm(sum) * weight, and that sum = x + residual.
struct AddRmsNorm {
  static constexpr std::string_view name = "add_rms_norm";
  using Tensors = Arity<3, 2>;
  float epsilon;
};

/// x [batch, tokens, width], fp32 scale and shift [batch, 1, width] -> rms_norm(x) * scale + shift
struct RmsModulate {
  static constexpr std::string_view name = "rms_modulate";
  using Tensors = Arity<3>;
  float epsilon;
};

/// dy and x [batch, tokens, width], fp32 weight [batch, 1, width], added? like x -> added + dx, and fp32 dweight? and
/// dbias? like the weight, for y = norm(x) * weight + bias. The norm is a layer norm if `centres` is set, and otherwise
/// an RMS norm.
struct NormBackward {
  static constexpr std::string_view name = "norm_backward";
  using Tensors = Arity<4, 3>;
  float epsilon;
  bool centres;
  bool wants_weight;
  bool wants_bias;
};

/// dy and x [batch, tokens, heads, dim], fp32 weight [dim], fp32 rotation [tokens, dim / 2, 2] -> dx, for q or k in a
/// QkNormRotate whose weights are frozen and for one head.
struct NormRotateBackward {
  static constexpr std::string_view name = "norm_rotate_backward";
  using Tensors = Arity<4>;
  float epsilon;
};

enum class Curve : uint8_t {
  gelu_tanh,
  gelu,
  silu,
  sigmoid,
  relu,
  squared_relu,
  clamped,     // y = m * sigmoid(sharpness * m) * (clamp(b, -limit, limit) + 1), where m = min(a, limit)
  quick_gelu,  // a * sigmoid(sharpness * a)
};

/// a, b? of one shape -> y = curve(a) * b
struct Activate {
  static constexpr std::string_view name = "activate";
  using Tensors = Arity<2>;
  Curve curve;
  float sharpness = 1.702F;
  float limit = 7;
};

/// dy, a, b? -> da, db?
struct ActivateBackward {
  static constexpr std::string_view name = "activate_backward";
  using Tensors = Arity<3, 2>;
  Activate forward;
};

/// x [batch, tokens, heads, dim], fp32 cosines and sines [batch, tokens, 1 or 2, pairs] -> y. This is RoPE on the first
/// 2 * pairs channels. A channel is paired with its neighbour if `interleaved`, and otherwise with the one `pairs`
/// further on. The tables have one value for a pair, or one for each of its channels. `backwards` negates the sines.
struct Rotate {
  static constexpr std::string_view name = "rotate";
  using Tensors = Arity<3>;
  bool interleaved;
  bool backwards;
};

/// x, residual? -> residual + x / (1 - rate), or the residual alone where an element is dropped.
struct Dropout {
  static constexpr std::string_view name = "dropout";
  using Tensors = Arity<2>;
  float rate;
  uint64_t seed;

  /// Returns whether the element at this row-major index is kept. The random bits come from SplitMix64's mixer.
  constexpr bool keeps(int64_t place) const {
    uint64_t bits = seed + ((static_cast<uint64_t>(place) + 1) * 0x9e3779b97f4a7c15);
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return static_cast<float>(bits >> 40) >= rate * 0x1p24F;
  }
};

/// A sliding window: query i sees the keys from i + diagonal - before to i + diagonal + after. A negative `before` or
/// `after` means no limit on that side.
struct Window {
  int64_t before = -1;
  int64_t after = -1;
  int64_t diagonal = 0;

  constexpr bool hides() const { return before >= 0 || after >= 0; }
};

/// x [batch, heads, queries, keys], u8 hidden? like x -> softmax(scale * x) over the unmasked keys. A row with every
/// key masked gives zeros.
struct MaskedSoftmax {
  static constexpr std::string_view name = "masked_softmax";
  using Tensors = Arity<2>;
  float scale;
  Window window;
};

/// dy, y [..., n] -> dx, for y = softmax(scale * x).
struct SoftmaxBackward {
  static constexpr std::string_view name = "softmax_backward";
  using Tensors = Arity<2>;
  float scale;
};

/// q [batch, queries, heads, dim], k [batch, keys, groups, dim], v [batch, keys, groups, out], bias? as for Attention
///   -> y [batch, queries, heads, out], fp32 log_sum_exp [batch, heads, queries].
/// As in grouped-query attention, neighbouring heads share a group of keys and values. A query that sees no key gets
/// zeros, and a log_sum_exp of `unseen` or less. The kernel chooses which weights dropout drops, so a platform that
/// takes dropout in the forward must take it in the backward too.
struct MaskedAttention {
  static constexpr std::string_view name = "masked_attention";
  using Tensors = Arity<4, 2>;
  static constexpr float unseen = -1e30F;
  float scale;
  Window window{};
  float dropout = 0;
  uint64_t seed = 0;
  bool has_other_gradients = false;  // The bias needs a gradient, or the log-sum-exp has one.
  bool bias_only_hides = false;      // The bias is a mask: each element is 0 or minus infinity.
};

/// dy, q, k, v, bias?, y, log_sum_exp, its gradient? -> dq, dk, dv, dbias?. As in ring attention, the keys may be a
/// subset of those over which y and log_sum_exp were computed.
struct AttentionBackward {
  static constexpr std::string_view name = "attention_backward";
  using Tensors = Arity<8, 4>;
  MaskedAttention forward;
  bool wants_bias;
};

/// q [queries, heads, dim], k and v [keys, groups, dim], and for the queries and then the keys, int32 cu_seqlens and
/// their padded form [sequences + 1] -> y like q, fp32 log_sum_exp [queries, heads]. This is varlen attention in the
/// thd format: MaskedAttention within each sequence, and zeros in the padding between them. It has no composed form,
/// since that would read the lengths on the host. Only the backward reads log_sum_exp, so the kernel chooses its
/// layout.
struct PackedAttention {
  static constexpr std::string_view name = "packed_attention";
  using Tensors = Arity<7, 2>;
  MaskedAttention each;
  int64_t most_queries = 0;  // The longest sequence's length (max_seqlen), if it is known.
  int64_t most_keys = 0;
  /// Where each sequence ends, for a device that needs that on the host. If these are given, no sequence is empty, and
  /// there is no padding between sequences.
  std::vector<int64_t> query_ends{};
  std::vector<int64_t> key_ends{};
};

/// dy, the inputs of PackedAttention, y, log_sum_exp -> dq, dk, dv
struct PackedAttentionBackward {
  static constexpr std::string_view name = "packed_attention_backward";
  using Tensors = Arity<10, 3>;
  PackedAttention forward;
};

/// Asks whether the device has kernels for PackedAttention and its backward, for heads of this type and size.
struct OffersPackedAttention {
  static constexpr std::string_view name = "offers_packed_attention";
  using Tensors = Arity<0, 0>;
  DType dtype;
  int64_t dim;
};

/// Asks whether the device has those kernels for this call if the host supplies the sequences' ends.
struct OffersPackedAttentionByEnds {
  static constexpr std::string_view name = "offers_packed_attention_by_ends";
  using Tensors = Arity<0, 0>;
  MaskedAttention each;
  Shape queries;  // [queries, heads, dim]
  int64_t keys;
  int64_t sequences;
};

/// logits [rows, classes], int32 targets [rows], fp32 class weights? w [classes] -> fp32 losses and lse [rows].
/// With z = softcap * tanh(logits / softcap), or the logits at 0, and lse its log-sum-exp, a row's loss is
/// (1 - smoothing) * w[target] * (lse - z[target]) + smoothing * mean(w * (lse - z)). A target of -1 gives two zeros.
struct CrossEntropy {
  static constexpr std::string_view name = "cross_entropy";
  using Tensors = Arity<3, 2>;
  float smoothing;
  float softcap;
};

/// fp32 dlosses and dlse? [rows], logits, targets, w?, lse -> dlogits, which may alias the logits.
struct CrossEntropyBackward {
  static constexpr std::string_view name = "cross_entropy_backward";
  using Tensors = Arity<6>;
  CrossEntropy forward;
};

/// gradient, weight, mean, square, fp32 factor? [1], all else [n] -> weight, mean, square, which may be updated in
/// place. `mean` and `square` are Adam's two moments. The gradient is first multiplied by the factor. Each tensor may
/// have its own floating-point type.
struct AdamStep {
  static constexpr std::string_view name = "adam_step";
  using Tensors = Arity<5, 3>;
  float rate;
  std::array<double, 2> betas;
  float epsilon;
  float weight_decay;
  bool decouples;  // True for AdamW. Otherwise the weight decay is added to the gradient.
  int64_t step;    // Steps count from 1. A step of 0 turns off bias correction.
};

}  // namespace upslope::op
