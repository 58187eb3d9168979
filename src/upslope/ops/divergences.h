#pragma once

// How far one distribution is from another. The two have one shape, and the results are fp32.

#include "upslope/core/tensor.h"

namespace upslope {

struct KlOptions {
  bool target_is_log = false;
  float epsilon = 1e-10F;  // a plain target's logarithm is that of at least this
  bool sums_rows = true;   // over the last axis, which stays with size 1
};

/// The terms of KL(target || q): target * (log(target) - log_q).
Tensor kl_divergence(const Tensor& log_q, const Tensor& target, const KlOptions& options = {});

/// beta KL(p || m) + (1 - beta) KL(q || m) over the last axis, which stays with size 1, for m = beta p + (1 - beta) q.
/// At a beta of 0 it is KL(p || q), and at 1 it is KL(q || p).
Tensor js_divergence(const Tensor& log_q, const Tensor& log_p, float beta);

}  // namespace upslope
