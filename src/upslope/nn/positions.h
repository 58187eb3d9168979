#pragma once

// Position tables are made on the host in f64, so that every device gets the same ones.

#include <span>
#include <vector>

#include "upslope/core/tensor.h"

namespace upslope::nn {

/// Returns fp32 [values, width], as for a timestep embedding: the cosines and then the sines of each value, at
/// wavelengths from 2 pi to 10,000 times that.
Tensor sinusoidal_embedding(std::span<const float> values, int64_t width, Device& device);

/// Makes RoPE tables [tokens, dim / 2, 2] for positions along several axes. Axis i rotates widths[i] of the dim
/// channels. Concatenate a sequence's tables, and pass the result through prepared_rotation().
struct Rope {
  /// One number for each axis. It may be negative.
  using Position = std::vector<int64_t>;

  Shape widths;
  double theta = 10'000;

  /// Returns the table of a grid's tokens in row-major order. The first token is at `origin`, or else at zero.
  Tensor grid(const Shape& sizes, Device& device, const Position& origin = {}) const;
  /// Returns the table of `count` tokens at first, first + step, first + 2 step and so on.
  Tensor line(int64_t count, const Position& first, const Position& step, Device& device) const;
};

}  // namespace upslope::nn
