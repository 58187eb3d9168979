#pragma once

// The parts of a linear layer that other backwards are built from.

#include <array>
#include <optional>

#include "upslope/core/backward_context.h"
#include "upslope/ops/linear.h"

namespace upslope {

/// y = gelu_tanh(z), and z = linear(x, weight, bias). Only a backward reads z, so it is absent without a tape.
std::array<Tensor, 2> linear_gelu(const Tensor& x, const Tensor& weight, const Tensor& bias);

/// Whether autograd can leave an epilogue fused. An activation's backward needs its input, and so does a trained
/// gate's.
bool has_fused_backward(const Epilogue& epilogue);
/// Whether linear() would skip the product now, since a recomputed block has its result or does not read it.
bool is_left_out(const Epilogue& epilogue);
/// Returns the gradient of a product, given that of its fused epilogue. The gate may be absent.
Tensor before_gate(const Tensor& dy, const Tensor& gate);
/// Applies any other epilogue to a product in separate ops, each of which has a backward.
Tensor apply_epilogue(Tensor y, const Epilogue& epilogue);

/// Computes a linear layer's weight and bias gradients. `weight` and `bias` are their indices among the inputs.
void give_parameter_gradients(BackwardContext& ctx, const Tensor& dy, const Tensor& x, size_t weight,
                              std::optional<size_t> bias = {});

}  // namespace upslope
