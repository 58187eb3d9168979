#pragma once

#include <span>
#include <string>
#include <string_view>

#include "upslope/core/weight.h"

namespace upslope {

/// The weights of one component of a model, under diffusers' names.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  virtual bool has(const std::string& name) const = 0;
  /// Whether a LoRA changes any of the weights.
  virtual bool has_lora() const { return false; }

  /// Returns a weight, and marks it as used. Throws an InputError if it is missing or has another shape.
  virtual Weight take(const std::string& name, const Shape& shape) = 0;

  /// Throws an InputError if a weight was never taken, like PyTorch's unexpected keys, unless its name starts with one
  /// of `unneeded`.
  virtual void require_all_taken(std::span<const std::string_view> unneeded) const = 0;

  /// Reads every weight that was taken, and throws an InputError that names any that holds a NaN or an infinity.
  virtual void require_finite() const = 0;
};

}  // namespace upslope
