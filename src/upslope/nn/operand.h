#pragma once

#include <functional>

#include "upslope/ops/norm.h"
#include "upslope/ops/quantized.h"

namespace upslope::nn {

/// The input of one or more linear layers. It is worked out once, in the form that a layer asks for, so that a norm
/// before an 8-bit layer quantises as it goes.
class Operand {
 public:
  Operand(const Tensor& x) : Operand(x, [x] { return x; }, [x](DType type) { return quantize(x, type); }) {}
  /// The result has the shape, type and device of `like`.
  Operand(Tensor like, std::function<Tensor()> plain, std::function<Quantized(DType)> quantized)
      : like_(std::move(like)), make_plain_(std::move(plain)), make_quantized_(std::move(quantized)) {}

  const Tensor& like() const { return like_; }

  const Tensor& plain() const {
    if (!plain_) plain_ = make_plain_();
    return plain_;
  }

  const Quantized& quantized(DType type) const {
    if (!quantized_.values) quantized_ = make_quantized_(type);
    return quantized_;
  }

 private:
  Tensor like_;
  std::function<Tensor()> make_plain_;
  std::function<Quantized(DType)> make_quantized_;
  mutable Tensor plain_;
  mutable Quantized quantized_;
};

/// layer_norm(x) * (1 + scale) + shift
inline Operand modulated(const Tensor& x, const Tensor& scale, const Tensor& shift, float epsilon) {
  return {x, [=] { return norm_modulate(x, scale, shift, epsilon); },
          [=](DType type) { return norm_modulate_quantized(x, scale, shift, epsilon, type); }};
}

}  // namespace upslope::nn
