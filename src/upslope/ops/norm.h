#pragma once

// Norms over the last axis. Their weights, scales and tables are fp32 whatever the type of x.

#include <array>

#include "upslope/core/functions.h"
#include "upslope/core/tensor.h"

namespace upslope {

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, float epsilon);

/// layer_norm(x) * (1 + scale) + shift, for x [batch, tokens, width] and a scale and shift [batch, 1, width].
Tensor norm_modulate(const Tensor& x, const Tensor& scale, const Tensor& shift, float epsilon);

struct RmsNormOptions {
  Activation activation = Activation::none;
  Tensor into{};  // An optional output tensor.
};

Tensor rms_norm(const Tensor& x, const Tensor& weight, float epsilon, const RmsNormOptions& options = {});

/// Returns rms_norm(x + residual) and x + residual.
std::array<Tensor, 2> add_rms_norm(const Tensor& x, const Tensor& residual, const Tensor& weight, float epsilon);

/// residual + rms_norm(x) * weight. `into` and `ends_block` are as in a linear layer's Epilogue.
Tensor rms_norm_add(const Tensor& x, const Tensor& weight, const Tensor& residual, float epsilon,
                    const Tensor& into = {}, bool ends_block = false);
/// Returns y = residual + rms_norm(x) * weight, and rms_norm(y) * next_weight.
std::array<Tensor, 2> rms_norm_add_norm(const Tensor& x, const Tensor& weight, const Tensor& residual, float epsilon,
                                        const Tensor& next_weight, float next_epsilon);

/// rms_norm(x) * scale + shift, with the shapes of norm_modulate.
Tensor rms_modulate(const Tensor& x, const Tensor& scale, const Tensor& shift, float epsilon);

/// x is [batch, ..., channels]. Each of `groups` runs of channels is standardised over all the axes between.
Tensor group_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, int64_t groups, float epsilon,
                  Activation activation);

/// An RMS norm of q and k [batch, tokens, heads, dim], then their rotary embedding. The norm spans all heads if the
/// weights are [heads * dim], and each head if they are [dim]. `rotation`, which may be absent, is
/// [tokens, dim / 2, 2]: the cosine and sine for each pair of neighbours.
std::array<Tensor, 2> qk_norm_rotate(const Tensor& q, const Tensor& k, const Tensor& q_weight, const Tensor& k_weight,
                                     const Tensor& rotation, float epsilon, const std::array<Tensor, 2>& into = {});

/// Converts a RoPE table to the layout that its device's kernel reads for `dtype`. The first axis stays the tokens.
Tensor prepared_rotation(const Tensor& rotation, DType dtype);

}  // namespace upslope
