#pragma once

// The cross entropy of linear(x, weight, bias), for x [rows, width] and a weight [classes, width] of its type. The
// logits are made a chunk of rows at a time, and the weight's gradient is summed over the chunks in fp32.

#include "upslope/ops/losses.h"

namespace upslope {

struct LinearCrossEntropyOptions {
  CrossEntropyOptions loss{};
  bool wants_best_classes = false;
  int64_t chunk_rows = 0;  // at 0, a chunk's logits are about as large as the weight
  /// For a total: all rows are one chunk, whose logits' gradient is kept. The weight's then needs no fp32 sums.
  bool keeps_logits = false;
};

/// All are fp32.
struct LinearLosses {
  Tensor losses;        // [rows]
  Tensor lse;           // [rows]
  Tensor best_classes;  // [rows], where they are wanted
  Tensor total;         // [1], of linear_cross_entropy_total
};

/// The losses and lse have gradients, for which the backward makes the logits again.
LinearLosses linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& targets,
                                  const LinearCrossEntropyOptions& options = {});

/// Only the total has a gradient: the sum of the losses, and of lse^2 times the fp32 `lse_factor` [1] if that is there.
/// Under a tape its gradients are made along with it, so that the logits are made only once.
LinearLosses linear_cross_entropy_total(const Tensor& x, const Tensor& weight, const Tensor& bias,
                                        const Tensor& targets, const Tensor& lse_factor,
                                        const LinearCrossEntropyOptions& options = {});

}  // namespace upslope
