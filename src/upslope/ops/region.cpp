#include "upslope/ops/region.h"

#include "upslope/core/strided_layout.h"

namespace upslope {

Tensor in_memory_order(const Tensor& view, const Tensor& x) {
  Tensor sorted = view;
  Tensor ordered = x;
  for (int i = 0; i < view.rank(); ++i) {
    for (int j = i + 1; j < view.rank(); ++j) {
      if (sorted.stride(j) <= sorted.stride(i)) continue;
      sorted = sorted.transpose(i, j);
      ordered = ordered.transpose(i, j);
    }
  }
  return ordered;
}

std::optional<Region> Region::of(const Tensor& view) {
  const StridedLayout<1> layout({in_memory_order(view, view)});
  const Shape& strides = layout.strides[0];
  const bool has_runs = strides[-1] == 1;
  const int64_t length = has_runs ? layout.shape[-1] : 1;
  const int outer_axes = layout.shape.rank() - (has_runs ? 1 : 0);
  if (outer_axes == 0) return Region{view.offset(), 1, length, length};
  if (outer_axes > 1 || strides[0] < length) return std::nullopt;
  return Region{view.offset(), layout.shape[0], strides[0], length};
}

Region Region::around(const Tensor& view) {
  if (const std::optional<Region> exact = of(view)) return *exact;
  int64_t length = 1;
  for (int axis = 0; axis < view.rank(); ++axis) length += (view.size(axis) - 1) * view.stride(axis);
  return {view.offset(), 1, length, length};
}

int64_t Region::count_before(int64_t index) const {
  if (index >= end()) return count();
  const int64_t span = std::max<int64_t>(index - offset, 0);
  return rows == 1 ? span : (span / pitch * length) + std::min(span % pitch, length);
}

bool Region::contains(const Region& other) const {
  if (other.offset < offset || other.end() > end()) return false;
  return rows == 1 ||
         ((other.rows == 1 || other.pitch == pitch) && ((other.offset - offset) % pitch) + other.length <= length);
}

bool Region::is_apart_from(const Region& other) const {
  if (other.offset < offset) return other.is_apart_from(*this);
  if (end() <= other.offset) return true;
  const int64_t column = (other.offset - offset) % pitch;
  return rows > 1 && (other.rows == 1 || other.pitch == pitch) && column >= length && column + other.length <= pitch;
}

}  // namespace upslope
