#pragma once

// The parts of a linear layer that other backwards are built from.

#include <array>
#include <optional>

#include "upslope/core/backward_context.h"
#include "upslope/ops/linear.h"

namespace upslope {

/// y = gelu_tanh(z), and z = linear(x, weight, bias). Only a backward reads z, so it is absent without a tape.
std::array<Tensor, 2> linear_gelu(const Tensor& x, const Tensor& weight, const Tensor& bias);

/// Applies an epilogue to a product in separate ops, each of which has a backward.
Tensor apply_epilogue(Tensor y, const Epilogue& epilogue);

/// Computes a linear layer's weight and bias gradients. `weight` and `bias` are their indices among the inputs.
void give_parameter_gradients(BackwardContext& ctx, const Tensor& dy, const Tensor& x, size_t weight,
                              std::optional<size_t> bias = {});

}  // namespace upslope
