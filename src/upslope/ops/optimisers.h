#pragma once

// Steps update their tensors in place, and compute in fp32. A step's tensors have one shape, which may be empty, and
// each has a floating type of its own.

#include <span>

#include "upslope/core/tensor.h"
#include "upslope/core/training_attributes.h"

namespace upslope {

/// The gradient counts times the fp32 `factor` [1], if that is there, so that clipping need not wait for the device.
void adam_step(const op::AdamStep& how, const Tensor& gradient, const Tensor& weight, const Tensor& mean,
               const Tensor& square, const Tensor& factor = {});

struct SgdStep {
  float rate;
  float momentum = 0;
  float dampening = 0;
  float weight_decay = 0;
  bool is_nesterov = false;
  bool decays_after_momentum = false;
  bool is_first = false;  // the velocity is then set, and not read
};

/// The velocity may be absent where there is no momentum.
void sgd_step(const SgdStep& how, const Tensor& gradient, const Tensor& weight, const Tensor& velocity);

/// The fp32 sum of each tensor's squares, [tensors]. There is at least one.
Tensor squared_norms(std::span<const Tensor> tensors);

/// Writes each of `from`, times `scale`, to its place in `to`, which may be itself. Gives fp32 [1]: 0 if all of `from`
/// was finite, and else NaN.
Tensor scale_all(std::span<const Tensor> from, std::span<const Tensor> to, float scale);

}  // namespace upslope
