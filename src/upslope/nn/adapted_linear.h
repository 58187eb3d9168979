#pragma once

#include "upslope/nn/trainable_weight_provider.h"
#include "upslope/ops/linear.h"

namespace upslope::nn {

/// Returns frozen + scale * up * down. Several adapters each have an equal share of the rows, as those of q, k and v
/// do.
Tensor merged_weight(const Tensor& frozen, std::span<const Adapter> adapters);

/// A linear layer with that weight.
///
/// The forward pass merges the adapter into the weight. There are far more tokens than the matrix has rows, so that
/// costs less than extra passes over the activations, and it computes what generation will. The backward pass stays in
/// the adapter's rank, and never forms the gradient of the whole matrix.
Tensor adapted_linear(const Tensor& x, const Tensor& frozen, std::span<const Adapter> adapters, const Tensor& bias,
                      const Epilogue& epilogue);

}  // namespace upslope::nn
