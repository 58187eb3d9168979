#pragma once

// Linear layers that are fused with the op after them. Their factors are 8-bit, or floating-point with absent scales.
// x is [batch, tokens, in], and the result has the type `output`.

#include "upslope/ops/quantized.h"

namespace upslope {

/// Returns silu(a) * b, where a and b are the halves of x weight^T. `into` is an optional output tensor. Unless the
/// result `is_read`, only its gradient matters, and its values may be left undefined.
Tensor linear_swiglu(const Quantized& x, const Quantized& weight, DType output, const Tensor& into = {},
                     bool is_read = true);

/// What qk_norm_rotate takes, for a norm over each head.
struct QkNormRotation {
  Tensor q_weight;
  Tensor k_weight;
  Tensor rotation;
  float epsilon;
};

/// Returns q, k and v side by side, from x weight^T + bias, with qk_norm_rotate applied to the first two.
Tensor linear_qkv(const Quantized& x, const Quantized& weight, const Tensor& bias, const QkNormRotation& then,
                  DType output, const Tensor& into = {});

}  // namespace upslope
