#pragma once

#include "upslope/core/functions.h"
#include "upslope/core/tensor.h"

namespace upslope {

/// scale * x + shift
Tensor affine(const Tensor& x, float scale, float shift);
Tensor clamp(const Tensor& x, float low, float high);
Tensor exp(const Tensor& x);
Tensor log(const Tensor& x);
Tensor rsqrt(const Tensor& x);
Tensor activate(const Tensor& x, Activation activation);

/// Shapes broadcast; types must agree.
Tensor operator+(const Tensor& a, const Tensor& b);
Tensor operator-(const Tensor& a, const Tensor& b);
Tensor operator*(const Tensor& a, const Tensor& b);
Tensor operator/(const Tensor& a, const Tensor& b);

inline Tensor operator+(const Tensor& x, float shift) { return affine(x, 1, shift); }
inline Tensor operator*(float scale, const Tensor& x) { return affine(x, scale, 0); }

}  // namespace upslope
