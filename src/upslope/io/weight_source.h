#pragma once

#include <span>
#include <string>
#include <string_view>

#include "upslope/core/weight.h"

namespace upslope {

/// What LoRAs have done to a stored weight.
enum class LoraChange : uint8_t { none, updated, replaced };

/// The weights of one component of a model, under diffusers' names.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  virtual bool has(const std::string& name) const = 0;

  /// Returns a weight, and marks it as used. Throws an InputError if it is missing or has another shape.
  virtual Weight take(const std::string& name, const Shape& shape) = 0;

  /// Returns the form in which most of the 8-bit matrices are stored, if products can read any as they are.
  virtual std::optional<Quantization> quantization() const { return std::nullopt; }

  /// Throws an InputError if a weight was never taken, like PyTorch's unexpected keys, unless its name starts with one
  /// of `unneeded`.
  virtual void require_all_taken(std::span<const std::string_view> unneeded) const = 0;

  /// Reads every weight that was taken, and throws an InputError that names any that holds a NaN or an infinity.
  virtual void require_finite() const = 0;

  virtual LoraChange lora_change(const std::string& /*name*/) const { return LoraChange::none; }
  /// Returns a bound on the device memory that the LoRAs add, whether they are merged once or at each use.
  virtual size_t lora_bytes() const { return 0; }
};

}  // namespace upslope
