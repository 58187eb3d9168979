#pragma once

// The contract between ops and kernels: each op's attributes, and its tensors in order, as inputs -> outputs. A `?`
// marks a tensor that may be absent. Inputs may have any strides. Outputs are contiguous unless the kernel accepts any
// strides. Arithmetic is in fp32 or better.

#include <array>
#include <cstdint>
#include <string_view>

#include "upslope/core/dtype.h"
#include "upslope/core/encoding.h"
#include "upslope/core/functions.h"

namespace upslope::op {

template <size_t Inputs, size_t Outputs = 1>
struct Arity {
  static constexpr size_t inputs = Inputs;
  static constexpr size_t outputs = Outputs;
};

// Every platform has a kernel for these.

/// from -> to, of one shape. The types are equal, or both floating-point, or u8 to int32, or u8 or int32 to fp32.
struct Copy {
  static constexpr std::string_view name = "copy";
  using Tensors = Arity<1>;
};

/// -> to
struct Fill {
  static constexpr std::string_view name = "fill";
  using Tensors = Arity<0>;
  float value;
};

/// x -> y
struct Unary {
  static constexpr std::string_view name = "unary";
  using Tensors = Arity<1>;
  UnaryFunction function;
  float a = 0;
  float b = 0;
};

/// a, b -> y, all of one shape and type.
struct Binary {
  static constexpr std::string_view name = "binary";
  using Tensors = Arity<2>;
  BinaryFunction function;
};

/// x [..., n] -> y [..., 1]
struct Reduce {
  static constexpr std::string_view name = "reduce";
  using Tensors = Arity<1>;
  Reduction reduction;
};

/// table [rows, width], int32 indices [...] -> y [..., width]. Every index must be inside the table.
struct Gather {
  static constexpr std::string_view name = "gather";
  using Tensors = Arity<2>;
};

/// a [batch, m, k], b [batch, k, n] -> y [batch, m, n], in the inputs' type or in fp32.
struct Matmul {
  static constexpr std::string_view name = "matmul";
  using Tensors = Arity<2>;
  DType output;
};

/// x [batch, t, h, w, in], weight [out, kt, kh, kw, in], bias? [out], residual? like y -> y [batch, t', h', w', out].
/// The weight and bias may be of any floating type.
struct Convolution {
  static constexpr std::string_view name = "convolution";
  using Tensors = Arity<4>;
  std::array<int64_t, 3> stride;
  std::array<int64_t, 3> padding;  // Zeros are added on both sides.
};

// These have composed forms, so a kernel is optional and may decline a call.

/// x [..., in], weight [out, in], bias? [out], gate? fp32 [batch, 1, out], residual? like y
///   -> y = residual + gate * activation(x weight^T + bias).
/// The weight and bias may be of any floating type. A gate needs x [batch, tokens, in] and a residual.
/// The weight is [out, strips, width] only on a device whose arrange() produces that layout.
struct Linear {
  static constexpr std::string_view name = "linear";
  using Tensors = Arity<5>;
  Activation activation;
};

/// x [..., width], fp32 weight [width], fp32 bias [width] -> y
struct LayerNorm {
  static constexpr std::string_view name = "layer_norm";
  using Tensors = Arity<3>;
  float epsilon;
};

/// x [batch, tokens, width], fp32 scale and shift [batch, 1, width] -> y = layer_norm(x) * (1 + scale) + shift
struct NormModulate {
  static constexpr std::string_view name = "norm_modulate";
  using Tensors = Arity<3>;
  float epsilon;
};

/// x [..., width], fp32 weight [width] -> y = activation(x / sqrt(mean(x^2) + epsilon) * weight)
struct RmsNorm {
  static constexpr std::string_view name = "rms_norm";
  using Tensors = Arity<2>;
  float epsilon;
  Activation activation;
};

/// x [..., width], fp32 weight [width], residual like x -> y = residual + rms_norm(x) * weight, as in a sandwich norm.
struct RmsNormAdd {
  static constexpr std::string_view name = "rms_norm_add";
  using Tensors = Arity<3>;
  float epsilon;
};

/// The inputs of RmsNormAdd, and an fp32 next_weight [width] -> its y, and rms_norm(y) * next_weight. These are the two
/// norms that a sandwich norm has between one sublayer and the next.
struct RmsNormAddNorm {
  static constexpr std::string_view name = "rms_norm_add_norm";
  using Tensors = Arity<4, 2>;
  float epsilon;
  float next_epsilon;
};

/// x [batch, pixels, channels], fp32 weight and bias [channels] -> y = activation(standardised * weight + bias), where
/// a group of neighbouring channels is standardised over all pixels.
struct GroupNorm {
  static constexpr std::string_view name = "group_norm";
  using Tensors = Arity<3>;
  int64_t groups;
  float epsilon;
  Activation activation;
};

/// u8 packed [rows, bytes], and in fp32 row_scales? [rows], block_scales? [rows, blocks], column_scales? [values]
///   -> y [rows, values] = rotated(packed values * block_scales * row_scales) * column_scales, in the type `output`.
/// A row's blocks are of one length.
struct Unpack {
  static constexpr std::string_view name = "unpack";
  using Tensors = Arity<4>;
  Encoding encoding;
  DType output;
  int64_t rotation;  // the size of ConvRot's groups, or 0: see decode::rotate_fours
};

/// q and k [batch, tokens, heads, dim], their fp32 weights, fp32 rotation? [tokens, dim / 2, 2] -> q', k'.
/// This is QK norm followed by RoPE. The RMS norm spans all heads if the weights are [heads * dim], or each head if
/// they are [dim]. Each pair of neighbours is then rotated by its (cosine, sine). A device with `spreads_rotation` may
/// get the table in q's type, with each value twice: [tokens, dim / 2, 2, 2].
struct QkNormRotate {
  static constexpr std::string_view name = "qk_norm_rotate";
  using Tensors = Arity<5, 2>;
  float epsilon;
};

/// fp32 x [..., n] -> softmax(scale * x) in the type `output`, and its fp32 log-sum-exp [..., 1].
struct Softmax {
  static constexpr std::string_view name = "softmax";
  using Tensors = Arity<1, 2>;
  float scale;
  DType output;
};

/// q [batch, queries, heads, dim], k and v [batch, keys, heads, dim], fp32 bias? [batch, heads, queries, keys]
///   -> y like q, and fp32 log_sum_exp? [batch, heads, queries]. The bias is added after the scale.
struct Attention {
  static constexpr std::string_view name = "attention";
  using Tensors = Arity<4, 2>;
  float scale;
  int64_t last_key_copies;  // The last key and value stand for this many equal ones.
  bool wants_log_sum_exp;
};

}  // namespace upslope::op
