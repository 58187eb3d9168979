#pragma once

#include <map>

#include "upslope/io/weight_source.h"

namespace upslope {

/// bf16 weights of any name and shape, drawn as PyTorch draws a new layer's, and kept in host memory. For benchmarks.
class RandomWeights final : public WeightSource {
 public:
  /// Blank ones are all zeros, and take neither time nor memory.
  explicit RandomWeights(bool is_blank = false) : is_blank_(is_blank) {}

  bool has(const std::string& /*name*/) const override { return true; }
  Weight take(const std::string& name, const Shape& shape) override;
  void require_all_taken(std::span<const std::string_view> /*unneeded*/) const override {}
  void require_finite() const override {}

 private:
  bool is_blank_;
  std::map<std::string, Weight> drawn_;
};

}  // namespace upslope
