#pragma once

#include <cstdint>
#include <random>
#include <vector>

namespace upslope {

/// What torch.randn draws in fp32 from torch.Generator("cpu").manual_seed(seed), call after call.
class Noise {
 public:
  explicit Noise(uint64_t seed) : generator_(static_cast<uint32_t>(seed)) {}

  /// `count` is 16 or more.
  std::vector<float> draw(int64_t count);

 private:
  std::mt19937 generator_;
};

}  // namespace upslope
