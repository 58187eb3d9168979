#pragma once

#include <optional>

#include "upslope/core/tensor.h"

namespace upslope {

/// The elements of its storage that a view covers: `rows` runs of `length` elements, which start `pitch` apart. A range
/// of a tensor's tokens, of its channels, or of both is such a region.
struct Region {
  int64_t offset;
  int64_t rows;
  int64_t pitch;
  int64_t length;

  /// Returns nothing if the view's elements form no region. The order of its axes does not matter.
  static std::optional<Region> of(const Tensor& view);
  /// Returns a region that contains all of the view's elements.
  static Region around(const Tensor& view);

  int64_t count() const { return rows * length; }
  /// Returns how many of its elements lie before this index of the storage.
  int64_t count_before(int64_t index) const;
  /// These two may answer false for regions of different pitches, even where true would be right.
  bool contains(const Region& other) const;
  bool is_apart_from(const Region& other) const;
  bool operator==(const Region&) const = default;

 private:
  int64_t end() const { return offset + ((rows - 1) * pitch) + length; }
};

/// Returns x, which has the view's shape, with its axes in the order in which the view's lie in memory.
Tensor in_memory_order(const Tensor& view, const Tensor& x);

}  // namespace upslope
