#pragma once

// MLP ops that fuse the activation into the adjacent GEMMs, in both the forward and the backward.

#include <array>

#include "upslope/core/tensor.h"
#include "upslope/core/training_attributes.h"

namespace upslope {

class Tape;

/// Returns curve(a) * b, a and b, where a = x gate^T and b = x up^T for x [rows, in].
std::array<Tensor, 3> linear_glu(const Tensor& x, const Tensor& gate, const Tensor& up, op::Curve curve);

/// Returns da, and also db and h if b is given, for y = h weight^T and h = curve(a) * b. All are matrices.
std::array<Tensor, 3> activated_linear_backward(const Tensor& dy, const Tensor& weight, const Tensor& a,
                                                const Tensor& b, op::Curve curve);

/// linear(y, weight, bias) + residual, for the y and z of linear_gelu. The gradient goes straight to z.
Tensor linear_after_gelu(const Tensor& y, const Tensor& z, const Tensor& weight, const Tensor& bias,
                         const Tensor& residual);

/// linear_swiglu for an x that the tape follows and a weight that it does not. Autograd saves the products instead of
/// x, or, unless the result `is_read`, leaves them for the backward to compute.
Tensor frozen_swiglu(Tape& tape, const Tensor& x, const Tensor& weight, bool is_read);

/// Returns (curve(x gate^T) * (x up^T)) down^T. Autograd saves the gate and up projections, but not their GLU.
Tensor gated_mlp(const Tensor& x, const Tensor& gate, const Tensor& up, const Tensor& down, op::Curve curve);

}  // namespace upslope
