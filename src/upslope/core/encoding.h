#pragma once

#include <cstdint>

namespace upslope {

/// How a file packs a weight's values: as they are, as 8-bit floats, or in GGUF's blocks. decode.h has the layouts.
enum class Encoding : uint8_t { plain, fp8_e4m3, fp8_e5m2, q8_0, q4_0, q4_k, q5_k, q6_k };

struct BlockSize {
  int64_t values;
  int64_t bytes;
};

/// Of a packed encoding. A row is a whole number of blocks.
constexpr BlockSize block_size(Encoding encoding) {
  switch (encoding) {
    case Encoding::q8_0: return {32, 34};
    case Encoding::q4_0: return {32, 18};
    case Encoding::q4_k: return {256, 144};
    case Encoding::q5_k: return {256, 176};
    case Encoding::q6_k: return {256, 210};
    default: return {1, 1};
  }
}

}  // namespace upslope
