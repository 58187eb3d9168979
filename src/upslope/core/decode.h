#pragma once

// The values in packed blocks. All of it is constexpr, so that device code can call it too.

#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "upslope/core/encoding.h"

namespace upslope::decode {

/// Moving the bits into an fp32's fields and scaling by the difference of the biases serves subnormals too.
constexpr float from_half(uint32_t bits) {
  const uint32_t magnitude = (bits & 0x7fffU) << 13;
  const float value = (bits & 0x7c00U) == 0x7c00U ? std::bit_cast<float>(magnitude | 0x7f800000U)
                                                  : std::bit_cast<float>(magnitude) * 0x1p112F;
  return (bits & 0x8000U) != 0 ? -value : value;
}

constexpr float from_e4m3(uint32_t bits) {
  if ((bits & 0x7fU) == 0x7fU) return std::numeric_limits<float>::quiet_NaN();
  return from_half(((bits & 0x80U) << 8) | ((bits & 0x7fU) << 7)) * 0x1p8F;
}

constexpr float half_at(const uint8_t* bytes) { return from_half(bytes[0] | (uint32_t{bytes[1]} << 8)); }

constexpr int signed_at(const uint8_t* byte) { return (*byte ^ 0x80) - 0x80; }

constexpr int field(uint8_t byte, int shift, int width) { return (byte >> shift) & ((1 << width) - 1); }

/// Q4_K and Q5_K have a 6-bit scale (`which` 0) and minimum (1) for each eighth of a block, in 12 bytes.
constexpr int six_bits(const uint8_t* bytes, int eighth, int which) {
  if (eighth < 4) return field(bytes[eighth + (4 * which)], 0, 6);
  return field(bytes[eighth + 4], 4 * which, 4) | (field(bytes[eighth - 4 + (4 * which)], 6, 2) << 4);
}

/// Within each 16 values of a block, value i is step * level(i) - offset.
struct Scale {
  float step;
  float offset;
};

template <Encoding E>
constexpr Scale scale_of(const uint8_t* block, int i) {
  if constexpr (E == Encoding::q4_k || E == Encoding::q5_k) {
    return {half_at(block) * static_cast<float>(six_bits(block + 4, i / 32, 0)),
            half_at(block + 2) * static_cast<float>(six_bits(block + 4, i / 32, 1))};
  } else if constexpr (E == Encoding::q6_k) {
    return {half_at(block + 208) * static_cast<float>(signed_at(block + 192 + (i / 16))), 0};
  } else {
    return {half_at(block), 0};
  }
}

template <Encoding E>
constexpr int level_of(const uint8_t* block, int i) {
  if constexpr (E == Encoding::q8_0) {
    return signed_at(block + 2 + i);
  } else if constexpr (E == Encoding::q4_0) {
    return field(block[2 + (i % 16)], i / 16 * 4, 4) - 8;
  } else if constexpr (E == Encoding::q6_k) {
    const int low = field(block[(i / 128 * 64) + (i % 64)], i / 64 % 2 * 4, 4);
    return (low | (field(block[128 + (i / 128 * 32) + (i % 32)], i / 32 % 4 * 2, 2) << 4)) - 32;
  } else {
    constexpr int start = E == Encoding::q5_k ? 48 : 16;
    const int low = field(block[start + (i / 64 * 32) + (i % 32)], i / 32 % 2 * 4, 4);
    return E == Encoding::q5_k ? low | (field(block[16 + (i % 32)], i / 32, 1) << 4) : low;
  }
}

/// `Count` values of a packed run from `first` on, which must be a multiple of `Count`, itself a factor of 16.
template <Encoding E, int Count>
constexpr void values(const uint8_t* run, int64_t first, float* results) {
  constexpr BlockSize size = block_size(E);
  const uint8_t* block = run + (first / size.values * size.bytes);
  if constexpr (size.values == 1) {
    for (int i = 0; i < Count; ++i)
      results[i] = E == Encoding::fp8_e4m3 ? from_e4m3(block[i]) : from_half(block[i] << 8);
  } else {
    const int start = static_cast<int>(first % size.values) / Count * Count;
    const Scale scale = scale_of<E>(block, start);
    for (int i = 0; i < Count; ++i) {
      results[i] = (scale.step * static_cast<float>(level_of<E>(block, start + i))) - scale.offset;
    }
  }
}

/// Calls body.operator()<E>() for a packed `encoding`.
template <class Body>
void with_encoding(Encoding encoding, const Body& body) {
  [&]<Encoding... E>(std::integral_constant<Encoding, E>... /*all*/) {
    ((encoding == E ? body.template operator()<E>() : void()), ...);
  }(std::integral_constant<Encoding, Encoding::fp8_e4m3>(), std::integral_constant<Encoding, Encoding::fp8_e5m2>(),
    std::integral_constant<Encoding, Encoding::q8_0>(), std::integral_constant<Encoding, Encoding::q4_0>(),
    std::integral_constant<Encoding, Encoding::q4_k>(), std::integral_constant<Encoding, Encoding::q5_k>(),
    std::integral_constant<Encoding, Encoding::q6_k>());
}

/// All `count` values of a packed run, on the host.
void run(Encoding encoding, const uint8_t* bytes, int64_t count, float* results);

}  // namespace upslope::decode
