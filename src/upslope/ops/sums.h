#pragma once

// Sums that gradients are made of.

#include "upslope/core/tensor.h"

namespace upslope {

/// x [batch, rows, width], times `factor` if that is there, summed over the rows: fp32 [batch, 1, width].
Tensor column_sum(const Tensor& x, const Tensor& factor = {});

/// The fp32 sum of all of x, [1]. It has a gradient, unless there is a factor.
Tensor total(const Tensor& x, const Tensor& factor = {});

/// Adds a [m, k] times b [k, n] to fp32 `sums`, in place.
void add_product(const Tensor& sums, const Tensor& a, const Tensor& b);

/// Adds x, of any floating type, in place.
void add_to(const Tensor& sums, const Tensor& x);

}  // namespace upslope
