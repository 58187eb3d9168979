#pragma once

#include "upslope/core/functions.h"
#include "upslope/core/tensor.h"

namespace upslope {

/// a [batch, m, k] times b [batch, k, n], as `output`: their own type or fp32.
Tensor matmul(const Tensor& a, const Tensor& b, DType output);

/// residual + gate * x, for x [batch, tokens, width], an fp32 gate [batch, 1, width], and a residual that may be
/// absent.
Tensor gated_add(const Tensor& x, const Tensor& gate, const Tensor& residual, const Tensor& into = {});

/// What follows a linear layer's product: residual + gate * activation(product + bias).
struct Epilogue {
  Activation activation = Activation::none;
  Tensor gate{};  // fp32 [batch, 1, out]
  Tensor residual{};
  Tensor into{};  // a place for the result, which overlaps no input
};

/// x [..., in], weight [out, in], and a bias [out] that may be absent.
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias, const Epilogue& epilogue = {});

}  // namespace upslope
