#pragma once

// cuDNN's graphs, built once for each layout. Its front end takes most of a minute to compile, so one file includes it.

#include "upslope/core/op_attributes.h"
#include "upslope/core/tensor.h"

namespace upslope::cuda {

/// All are [batch, heads, tokens, dim], but the log-sum-exp, which may be absent. False where cuDNN has no kernel.
bool cudnn_attention(float scale, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& y,
                     const Tensor& log_sum_exp);

/// All name their channels second, wherever those lie in memory. False where cuDNN has no kernel.
bool cudnn_convolution(const op::Convolution& op, const Tensor& x, const Tensor& weight, const Tensor& y);

}  // namespace upslope::cuda
