#include "upslope/models/latents.h"

#include <algorithm>
#include <array>
#include <span>

#include "upslope/core/copy.h"
#include "upslope/ops/gather.h"

namespace upslope {
namespace {

struct GridToken {
  std::array<int32_t, 3> position;
  int32_t index;  // This is the token's place in row-major order.
};

/// Orders tokens as the leaves of a k-d tree, by halving them across their longest axis. The first token has place
/// `first` in the sequence. Each cut is at a multiple of a large power of two, so that blocks end at cuts.
void sort_into_tiles(std::span<GridToken> tokens, size_t first) {
  if (tokens.size() < 2) return;
  const auto extent = [&](size_t axis) {
    const auto [least, most] = std::ranges::minmax(tokens, {}, [&](const GridToken& t) { return t.position[axis]; });
    return most.position[axis] - least.position[axis];
  };
  const size_t axis = std::ranges::max(std::array<size_t, 3>{2, 1, 0}, {}, extent);
  const size_t middle = first + (tokens.size() / 2);
  size_t cut = first;
  for (size_t unit = 256; cut <= first || cut >= first + tokens.size(); unit /= 2)
    cut = (middle + (unit / 2)) / unit * unit;
  std::ranges::nth_element(tokens, tokens.begin() + static_cast<int64_t>(cut - first), {},
                           [&](const GridToken& t) { return std::pair(t.position[axis], t.index); });
  sort_into_tiles(tokens.first(cut - first), first);
  sort_into_tiles(tokens.subspan(cut - first), cut);
}

/// Returns the row-major index of each token in tile order.
std::vector<int32_t> tile_order(const Shape& grid, int64_t first_frame) {
  std::vector<GridToken> tokens;
  for (int32_t frame = 0; frame < grid[0]; ++frame) {
    for (int32_t row = 0; row < grid[1]; ++row) {
      for (int32_t column = 0; column < grid[2]; ++column) {
        tokens.push_back({{frame, row, column}, static_cast<int32_t>(tokens.size())});
      }
    }
  }
  const auto first = static_cast<size_t>(first_frame * grid[1] * grid[2]);
  sort_into_tiles(std::span(tokens).subspan(first), first);
  std::vector<int32_t> order(tokens.size());
  std::ranges::transform(tokens, order.begin(), &GridToken::index);
  return order;
}

Tensor tokens_at(const std::vector<int32_t>& indices, const Tensor& x) {
  return gather(contiguous(x.select(0, 0)), Tensor::from_host(indices, {1, std::ssize(indices)}, x.device()));
}

}  // namespace

Tensor LatentSpec::in_token_order(const Tensor& x) const {
  return first_tiled_frame ? tokens_at(tile_order(grid(), *first_tiled_frame), x) : x;
}

Tensor LatentSpec::in_row_major_order(const Tensor& x) const {
  if (!first_tiled_frame) return x;
  const std::vector<int32_t> order = tile_order(grid(), *first_tiled_frame);
  std::vector<int32_t> places(order.size());
  for (int32_t place = 0; place < std::ssize(order); ++place) places[order[place]] = place;
  return tokens_at(places, x);
}

}  // namespace upslope
