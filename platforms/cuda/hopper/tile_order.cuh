#pragma once

// The order in which a persistent GEMM's clusters take the tiles of its result.

#include <algorithm>

#include "cuda/hopper/pipeline.cuh"

namespace upslope::cuda::hopper {

/// A block's tile, counted in tiles.
struct TilePlace {
  int down;
  int across;
  bool is_alone;  // The cluster's other block has other columns, so the two share no operand.
};

/// The two blocks of a cluster take tiles that lie one above the other, and share the weight. Those bands are
/// rasterised in groups, so that concurrent tiles share both operands in L2. A wave that spans two groups shares less,
/// so the groups run along the result's longer side, and each turns back where the one before it ended.
///
/// An odd last row of tiles, such as a short text's after a picture's tokens, would leave every second block idle. With
/// `has_tail`, the blocks take its tiles side by side instead. The last block's may then lie beyond the result.
struct TileOrder {
  int bands;
  int across;
  bool has_tail;
  int group_width;

  static TileOrder of(int64_t tiles_down, int64_t tiles_across, bool allows_tail) {
    const bool has_tail = allows_tail && tiles_down % 2 == 1;
    const int64_t bands = has_tail ? tiles_down / 2 : divide_up(tiles_down, 2);
    constexpr int64_t best_width = 8;  // A wave is then about square.
    const int64_t shorter = std::min(bands, tiles_across);
    const int64_t groups = std::max<int64_t>((shorter + (best_width / 2)) / best_width, 1);
    return {static_cast<int>(bands), static_cast<int>(tiles_across), has_tail,
            static_cast<int>(divide_up(shorter, groups))};
  }

  constexpr int jobs() const { return (bands * across) + (has_tail ? (across + 1) / 2 : 0); }

  __device__ TilePlace place_of(int job) const {
    const int in_tail = job - (bands * across);
    if (in_tail < 0) return place_in_bands(job);
    return {2 * bands, (2 * in_tail) + static_cast<int>(blockIdx.x % 2), true};
  }

  __device__ TilePlace place_in_bands(int job) const {
    const int length = max(bands, across);
    const int group = job / (length * group_width);
    const int within = job % (length * group_width);
    const int width = min(group_width, min(bands, across) - (group * group_width));
    const int along = group % 2 == 0 ? within / width : length - 1 - (within / width);
    const int aside = (group * group_width) + (within % width);
    const bool runs_down = bands > across;
    return {(2 * (runs_down ? along : aside)) + static_cast<int>(blockIdx.x % 2), runs_down ? aside : along, false};
  }
};

}  // namespace upslope::cuda::hopper
