#pragma once

// The rules by which pipelines derive a size from a picture.

#include <optional>

#include "upslope/io/media/picture.h"

namespace upslope {

struct ImageSize {
  int64_t height;
  int64_t width;

  static ImageSize of(const Picture& picture) { return {picture.height, picture.width}; }

  /// Rounds each side down to a multiple, but not to 0.
  ImageSize rounded_down(int64_t multiple) const;
  /// Returns the size of this aspect ratio and about this area, with each side rounded to the nearest multiple.
  ImageSize with_area(int64_t area, int64_t multiple) const;

  bool operator==(const ImageSize&) const = default;
};

/// The sides that a request gives.
struct GivenSize {
  std::optional<int64_t> height{};
  std::optional<int64_t> width{};

  /// Takes each missing side from `size`.
  ImageSize or_else(ImageSize size) const { return {height.value_or(size.height), width.value_or(size.width)}; }
  /// Completes the size so that it has the aspect ratio of `shape`. If neither side is given, it has at most `area`.
  ImageSize keeping_aspect_ratio(ImageSize shape, int64_t area, int64_t multiple) const;
};

}  // namespace upslope
