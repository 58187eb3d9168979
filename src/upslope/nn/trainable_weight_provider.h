#pragma once

#include <string>

#include "upslope/core/weight.h"

namespace upslope::nn {

/// A LoRA adapter, which adds scale * up * down to a matrix.
struct Adapter {
  Tensor up{};    // [out, rank]; absent if there is no adapter
  Tensor down{};  // [rank, in]
  float scale = 1;
};

/// Gives layers, as they are built, the tensors that training will update. It fills in their values afterwards. A
/// layer that is built again, as an offloaded one is, gets the same tensors.
class TrainableWeightProvider {
 public:
  virtual ~TrainableWeightProvider() = default;
  /// Returns the trainable tensor that replaces the weight `name`, or an absent tensor if that weight is frozen.
  virtual Tensor trainable_weight(const std::string& name, const Weight& stored, DType dtype) = 0;
  /// Returns the LoRA adapter for the linear layer `name`, whose weight has the spec `matrix`.
  virtual Adapter adapter(const std::string& name, const Spec& matrix) = 0;
};

}  // namespace upslope::nn
