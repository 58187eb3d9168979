#pragma once

// Running a VAE on overlapping parts of a picture, where the whole would not fit. Places count latent cells.

#include <span>
#include <vector>

#include "upslope/core/shape.h"

namespace upslope::nn {

struct Tile {
  int64_t top;
  int64_t left;
  int64_t height;
  int64_t width;
};

/// Tiles of one size, at most `side` a side, that cover the whole and overlap by at least a quarter.
std::vector<Tile> cover(int64_t height, int64_t width, int64_t side);

/// Blends the tiles' results on the host. Each counts for less towards its edges.
class Mosaic {
 public:
  /// `shape` is [frames, height, width, channels], with `scale` pixels along a cell.
  Mosaic(const Shape& shape, int64_t scale);

  /// `values` is one frame of the tile: [height, width, channels].
  void add(const Tile& tile, int64_t frame, std::span<const float> values);
  /// All frames, once every tile is in.
  std::vector<float> finish();

 private:
  Shape shape_;
  int64_t scale_;
  std::vector<float> sums_;
  std::vector<float> weights_;  // of one frame's pixels
};

}  // namespace upslope::nn
