#pragma once

// The order in which a persistent GEMM's clusters take the tiles of its result.

#include "cuda/hopper/pipeline.cuh"

namespace upslope::cuda::hopper {

/// A block's tile, counted in tiles.
struct TilePlace {
  int down;
  int across;
  bool is_alone;  // The cluster's other block has other columns, so the two share no operand.
};

/// The two blocks of a cluster take tiles that lie one above the other, and share the weight. Those bands are
/// rasterised in groups, so that concurrent tiles share both operands in L2.
///
/// An odd last row of tiles, such as a short text's after a picture's tokens, would leave every second block idle. With
/// `has_tail`, the blocks take its tiles side by side instead. The last block's may then lie beyond the result.
struct TileOrder {
  int bands;
  int across;
  bool has_tail;

  static TileOrder of(int64_t tiles_down, int64_t tiles_across, bool allows_tail) {
    const bool has_tail = allows_tail && tiles_down % 2 == 1;
    return {static_cast<int>(has_tail ? tiles_down / 2 : divide_up(tiles_down, 2)), static_cast<int>(tiles_across),
            has_tail};
  }

  constexpr int jobs() const { return (bands * across) + (has_tail ? (across + 1) / 2 : 0); }

  __device__ TilePlace place_of(int job) const {
    const int in_tail = job - (bands * across);
    if (in_tail < 0) return place_in_bands(job);
    return {2 * bands, (2 * in_tail) + static_cast<int>(blockIdx.x % 2), true};
  }

  __device__ TilePlace place_in_bands(int job) const {
    constexpr int group_bands = 8;
    const int group_jobs = across * group_bands;
    const int first = job / group_jobs * group_bands;
    const int height = min(group_bands, bands - first);
    return {(2 * (first + (job % group_jobs % height))) + static_cast<int>(blockIdx.x % 2), job % group_jobs / height,
            false};
  }
};

}  // namespace upslope::cuda::hopper
