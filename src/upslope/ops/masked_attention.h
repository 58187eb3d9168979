#pragma once

#include "upslope/core/tensor.h"
#include "upslope/core/training_attributes.h"

namespace upslope {

/// Converts a u8 mask to an additive fp32 bias: minus infinity where the mask is 1, and 0 elsewhere.
Tensor bias_of_mask(const Tensor& hidden);

/// `hidden`, which may be absent, broadcasts to x [batch, heads, queries, keys].
Tensor masked_softmax(const Tensor& x, const Tensor& hidden, const op::MaskedSoftmax& how);

/// Returns the output and its log-sum-exp, both differentiable. The optional fp32 bias broadcasts to the scores.
std::array<Tensor, 2> masked_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& bias,
                                       const op::MaskedAttention& how);

/// Returns dq, dk and dv for a subset of the keys, given the output and log-sum-exp over all keys.
std::array<Tensor, 3> attention_backward(const Tensor& dy, const std::array<Tensor, 3>& qkv, const Tensor& y,
                                         const Tensor& log_sum_exp, const op::MaskedAttention& how,
                                         const std::array<Tensor, 3>& into = {});

class BackwardContext;
/// Runs the backward of any op that has op::MaskedAttention's tensors and saves them all.
void backprop_attention(const op::MaskedAttention& how, BackwardContext& ctx);

}  // namespace upslope
