#pragma once

#include "upslope/core/functions.h"
#include "upslope/core/tensor.h"

namespace upslope {

/// Multiplies a [batch, m, k] by b [batch, k, n]. `output` is their dtype or fp32.
Tensor matmul(const Tensor& a, const Tensor& b, DType output);

/// residual + gate * x, for x [batch, tokens, width], an fp32 gate [batch, 1, width], and a residual that may be
/// absent.
Tensor gated_add(const Tensor& x, const Tensor& gate, const Tensor& residual, const Tensor& into = {});

/// A linear layer's GEMM epilogue: residual + gate * activation(product + bias).
struct Epilogue {
  Activation activation = Activation::none;
  Tensor gate{};  // fp32 [batch, 1, out]
  Tensor residual{};
  Tensor into{};            // An optional output tensor, which must not overlap an input.
  bool ends_block = false;  // No op of the block reads the result, so activation recomputation can leave it out.
  bool is_costly = false;   // Recomputation keeps the result where it has room. There must be no `into`.
};

/// x [..., in], weight [out, in], and a bias [out] that may be absent.
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias, const Epilogue& epilogue = {});

}  // namespace upslope
