#pragma once

// Latents [batch, channels, frames, height, width] as tokens, each of a square patch in one frame.

#include "upslope/core/copy.h"

namespace upslope::nn {

enum class PatchOrder : uint8_t { channels_first, channels_last };

/// [batch, tokens, channels * side * side]
inline Tensor to_patches(const Tensor& latents, int64_t side) {
  const Tensor cut = latents.unflatten(4, {-1, side}).unflatten(3, {-1, side});
  return contiguous(cut.permute({0, 2, 3, 5, 1, 4, 6})).flatten(4, 6).flatten(1, 3);
}

/// The reverse, in fp32, for latents of this `shape`.
inline Tensor from_patches(const Tensor& tokens, const Shape& shape, int64_t side, PatchOrder order) {
  const Tensor grid = tokens.unflatten(1, {shape[2], shape[3] / side, shape[4] / side});
  const Tensor cut = order == PatchOrder::channels_first
                         ? grid.unflatten(4, {-1, side, side}).permute({0, 4, 1, 2, 5, 3, 6})
                         : grid.unflatten(4, {side, side, -1}).permute({0, 6, 1, 2, 4, 3, 5});
  return contiguous(cast(cut, DType::f32)).reshape(shape);
}

}  // namespace upslope::nn
