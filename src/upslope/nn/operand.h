#pragma once

#include <functional>
#include <map>

#include "upslope/ops/norm.h"
#include "upslope/ops/quantized.h"
#include "upslope/parallel/attention_strategy.h"

namespace upslope::nn {

/// The input of one or more linear layers. It is computed lazily, and once in each form that a layer asks for, so that
/// quantisation can be fused into the kernel before an 8-bit layer.
class Operand {
 public:
  Operand(const Tensor& x) : Operand(x, [x] { return x; }, nullptr) {}
  /// The result has the type and device of `like`, and its shape but for the last axis. If `quantized` is null or
  /// returns no values, the plain result is quantised in a pass of its own.
  Operand(Tensor like, std::function<Tensor()> plain, std::function<Quantized(Quantization)> quantized)
      : like_(std::move(like)), make_plain_(std::move(plain)), make_quantized_(std::move(quantized)) {}

  /// Makes the operand of kernels that see only parts of rows. They can at best write fp8, since int8 needs each row's
  /// amax.
  static Operand piecewise(Tensor like, const std::function<Tensor()>& plain, bool has_fp8,
                           const std::function<Quantized()>& in_fp8) {
    return {std::move(like), plain,
            [=](Quantization to) { return has_fp8 && to.type == DType::fp8 ? in_fp8() : Quantized(); }};
  }

  const Tensor& like() const { return like_; }

  const Tensor& plain() const {
    if (!plain_) plain_ = make_plain_();
    return plain_;
  }

  const Quantized& quantized(Quantization to) const {
    Quantized& made = quantized_[to];
    if (!made.values && make_quantized_) made = make_quantized_(to);
    if (!made.values) made = quantize(plain(), to);
    return made;
  }

  /// Returns a view of some tokens of an operand [1, tokens, width].
  Operand rows(Range tokens) const& {
    return {tokens.of(like_, 1), [this, tokens] { return tokens.of(plain(), 1); },
            [this, tokens](Quantization to) {
              const auto& [values, scales] = quantized(to);
              return Quantized{tokens.of(values, 1), tokens.of(scales, 1)};
            }};
  }

 private:
  Tensor like_;
  std::function<Tensor()> make_plain_;
  std::function<Quantized(Quantization)> make_quantized_;
  mutable Tensor plain_;
  mutable std::map<Quantization, Quantized> quantized_;
};

/// layer_norm(x) * (1 + scale) + shift
inline Operand modulated(const Tensor& x, const Tensor& scale, const Tensor& shift, float epsilon) {
  return {x, [=] { return norm_modulate(x, scale, shift, epsilon); },
          [=](Quantization to) { return norm_modulate_quantized(x, scale, shift, epsilon, to); }};
}

/// rms_norm(x) * scale + shift
inline Operand rms_modulated(const Tensor& x, const Tensor& scale, const Tensor& shift, float epsilon) {
  return {x, [=] { return rms_modulate(x, scale, shift, epsilon); },
          [=](Quantization to) { return rms_modulate_quantized(x, scale, shift, epsilon, to); }};
}

/// Returns attention's result, with the heads concatenated and the tokens laid out as those of `like`.
inline Operand attended(AttentionStrategy& strategy, const Qkv& qkv, const Tensor& like) {
  const Shape shape = like.shape().with(-1, qkv[0].size(2) * qkv[0].size(3));
  return Operand::piecewise(
      like, [=, &strategy] { return strategy.attend(qkv, {}).reshape(shape); }, true,
      [=, &strategy] { return strategy.attend_in_fp8(qkv, {}).reshape(shape); });
}

}  // namespace upslope::nn
