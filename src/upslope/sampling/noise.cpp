#include "upslope/sampling/noise.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <span>

#include "upslope/core/error.h"
#include "upslope/io/host_threads.h"

namespace upslope {
namespace {

constexpr size_t block = 16;
constexpr size_t blocks_in_a_piece = 1024;

/// Applies the Box-Muller transform as PyTorch does, with radii from the block's first half and angles from its second.
void to_normal(std::span<float> uniform) {
  for (size_t i = 0; i < block / 2; ++i) {
    const double radius = std::sqrt(-2 * std::log(1.0 - uniform[i]));
    const double angle = 2 * std::numbers::pi * uniform[i + (block / 2)];
    uniform[i] = static_cast<float>(radius * std::cos(angle));
    uniform[i + (block / 2)] = static_cast<float>(radius * std::sin(angle));
  }
}

}  // namespace

std::vector<float> Noise::draw(int64_t count) {
  require(count >= int64_t{block}, "noise: {} values were wanted, but the least is {}", count, block);
  const auto uniform = [&] { return static_cast<float>(generator_() & 0xffffffU) * 0x1p-24F; };
  std::vector<float> values(static_cast<size_t>(count));
  std::ranges::generate(values, uniform);
  const size_t blocks = values.size() / block;
  parallel_for((blocks + blocks_in_a_piece - 1) / blocks_in_a_piece, [&](size_t piece) {
    for (size_t i = piece * blocks_in_a_piece; i < std::min(blocks, (piece + 1) * blocks_in_a_piece); ++i)
      to_normal(std::span(values).subspan(i * block));
  });
  if (values.size() % block != 0) {
    const std::span<float> last = std::span(values).last(block);
    std::ranges::generate(last, uniform);
    to_normal(last);
  }
  if (on_draw_) on_draw_(draws_++, values);
  return values;
}

}  // namespace upslope
