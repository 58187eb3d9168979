#pragma once

// Each random choice of a run follows from its seed, its purpose and a count. So there is no state to save, and it does
// not matter which rank draws it.

#include <cstdint>
#include <string_view>

namespace upslope::train {

enum class Draw : uint8_t { order, noise, timestep, angle, dropout, adapter, split, held_out_noise };

/// SplitMix64's step.
constexpr uint64_t mixed(uint64_t bits) {
  bits += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

constexpr uint64_t draw_bits(uint64_t seed, Draw purpose, uint64_t count) {
  return mixed(mixed(mixed(seed) + static_cast<uint64_t>(purpose)) + count);
}

/// Returns a uniform number in [0, 1).
constexpr double as_fraction(uint64_t bits) { return static_cast<double>(bits >> 11) * 0x1p-53; }

constexpr uint64_t digest_of(std::string_view text) {
  uint64_t bits = 0;
  for (const char c : text) bits = mixed(bits + static_cast<uint8_t>(c));
  return bits;
}

}  // namespace upslope::train
