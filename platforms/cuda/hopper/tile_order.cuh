#pragma once

// The order in which a persistent GEMM's pairs of blocks take the tiles of its result.

#include <algorithm>

#include "cuda/hopper/pipeline.cuh"

namespace upslope::cuda::hopper {

/// A block's tile, counted in tiles.
struct TilePlace {
  int down;
  int across;
  bool is_alone;  // The pair's other block has other columns, so the two share no operand.
};

/// The two blocks of a pair take tiles that lie one above the other, and share the weight. Those bands are rasterised
/// in groups, so that concurrent tiles share both operands in L2. A wave that spans two groups shares less, so the
/// groups run along the result's longer side, and each turns back where the one before it ended.
///
/// An odd last row of tiles, such as a short text's after a picture's tokens, would leave every second block idle. With
/// `has_tail`, the blocks take its tiles side by side instead. The last block's may then lie beyond the result.
struct TileOrder {
  int bands;
  int across;
  bool has_tail;
  int shift;        // If this is 1, each four jobs form a square. An odd last column and band follow the squares.
  int group_width;  // This counts squares, if there are any.

  static TileOrder of(int64_t tiles_down, int64_t tiles_across, bool allows_tail) {
    const bool has_tail = allows_tail && tiles_down % 2 == 1;
    const int64_t bands = has_tail ? tiles_down / 2 : divide_up(tiles_down, 2);
    return TileOrder{static_cast<int>(bands), static_cast<int>(tiles_across), has_tail}.grouped(0);
  }

  /// An odd last column reads all of x again, so a narrow result keeps its order.
  TileOrder in_squares() const {
    const auto suits = [](int side) { return side % 2 == 0 || side > best_width; };
    return suits(bands) && suits(across) ? grouped(1) : *this;
  }

  constexpr int jobs() const { return (bands * across) + (has_tail ? (across + 1) / 2 : 0); }
  constexpr int square_jobs() const { return shift * 4 * (bands / 2) * (across / 2); }

  __device__ TilePlace place_of(int job) const {
    const int in_tail = job - (bands * across);
    if (in_tail < 0) return place_in_bands(job);
    return {2 * bands, (2 * in_tail) + static_cast<int>(blockIdx.x % 2), true};
  }

  __device__ TilePlace place_in_bands(int job) const {
    const auto at = [](int band, int column) {
      return TilePlace{(2 * band) + static_cast<int>(blockIdx.x % 2), column, false};
    };
    if (const int left_over = job - square_jobs(); shift == 1 && left_over >= 0) {
      const int in_column = across % 2 * bands;
      return left_over < in_column ? at(left_over, across - 1) : at(bands - 1, left_over - in_column);
    }
    const int length = max(bands, across) >> shift;
    const int group = (job >> (2 * shift)) / (length * group_width);
    const int within = (job >> (2 * shift)) % (length * group_width);
    const int width = min(group_width, (min(bands, across) >> shift) - (group * group_width));
    const int along = group % 2 == 0 ? within / width : length - 1 - (within / width);
    const int aside = (group * group_width) + (within % width);
    const bool runs_down = bands > across;
    return at(((runs_down ? along : aside) << shift) + (job & shift),
              ((runs_down ? aside : along) << shift) + ((job >> 1) & shift));
  }

 private:
  static constexpr int best_width = 8;  // A wave is then about as long as it is wide.

  TileOrder grouped(int new_shift) const {
    const int shorter = std::min(bands, across);
    const int groups = std::max((shorter + (best_width / 2)) / best_width, 1);
    return {bands, across, has_tail, new_shift, static_cast<int>(divide_up(shorter >> new_shift, groups))};
  }
};

}  // namespace upslope::cuda::hopper
