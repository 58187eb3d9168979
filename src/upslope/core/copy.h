#pragma once

// The ops that only move data. They live in core because views, weights and kernels all lean on them.

#include <span>

#include "upslope/core/tensor.h"

namespace upslope {

/// Broadcasts and converts `from` into `to`. The two must not overlap.
void copy(const Tensor& from, const Tensor& to);

void fill(const Tensor& to, float value);
Tensor zeros(const Spec& spec, Device& device);

/// These give `x` itself where it is absent or already so.
Tensor cast(const Tensor& x, DType dtype);
Tensor contiguous(const Tensor& x);

/// `x` as [rows, last axis], with each row in one piece.
Tensor as_rows(const Tensor& x);

Tensor concatenate(std::span<const Tensor> parts, int axis);

/// `x` with its last slice along `axis` standing `copies` times.
Tensor repeat_last(const Tensor& x, int axis, int64_t copies);

}  // namespace upslope
