#pragma once

#include <map>

#include "upslope/io/weight_source.h"

namespace upslope {

/// Makes bf16 weights of any name and shape for benchmarks. They are drawn as PyTorch initialises a new layer, and are
/// kept in host memory.
class RandomWeights final : public WeightSource {
 public:
  /// Blank weights are all zeros, and take neither time nor memory. With an `encoding` of fp8_e4m3, q4_0 or int8,
  /// each matrix whose rows are a multiple of 256 is random codes instead, and int8 has ConvRot's rotation.
  explicit RandomWeights(bool is_blank = false, Encoding encoding = Encoding::plain)
      : is_blank_(is_blank), encoding_(encoding) {}

  bool has(const std::string& /*name*/) const override { return true; }
  Weight take(const std::string& name, const Shape& shape) override;
  std::optional<Quantization> quantization() const override;
  void require_all_taken(std::span<const std::string_view> /*unneeded*/) const override {}
  void require_finite() const override {}

 private:
  bool is_blank_;
  Encoding encoding_;
  std::map<std::string, Weight> drawn_;
};

}  // namespace upslope
