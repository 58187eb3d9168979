#pragma once

// A bias may hide all of a query's keys, and cuDNN does not say what it then gives.

#include "upslope/core/tensor.h"

namespace upslope::cuda {

/// A finite copy of a bias [batch, heads, queries, keys], with aligned rows. It has one sample or head where the bias
/// repeats them, but all the queries, since cuDNN's backward does not broadcast that axis.
Tensor finite_bias(const Tensor& bias);

/// Zeros the rows of y [batch, queries, heads, dim] whose query saw no key. The log-sum-exp is contiguous.
void clear_unseen(const Tensor& y, const Tensor& log_sum_exp);

/// A copy by which those queries weigh every key with 0 in the backward.
Tensor without_unseen(const Tensor& log_sum_exp);

}  // namespace upslope::cuda
