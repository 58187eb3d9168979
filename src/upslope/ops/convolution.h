#pragma once

#include <array>

#include "upslope/core/tensor.h"

namespace upslope {

struct ConvolutionOptions {
  std::array<int64_t, 3> stride{1, 1, 1};
  std::array<int64_t, 3> padding{0, 0, 0};
  Tensor residual{};  // added to the result
};

/// Channels last: x [batch, t, h, w, in], weight [out, kt, kh, kw, in], and a bias [out] that may be absent.
Tensor convolution(const Tensor& x, const Tensor& weight, const Tensor& bias, const ConvolutionOptions& options = {});

}  // namespace upslope
