#pragma once

#include <cstdint>
#include <vector>

namespace upslope {

/// What torch.randn draws in fp32 from torch.Generator("cpu").manual_seed(seed), for a count of 16 or more.
std::vector<float> normal_noise(uint64_t seed, int64_t count);

}  // namespace upslope
