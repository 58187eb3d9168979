#include "upslope/core/shape.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "upslope/core/error.h"

namespace upslope {

Shape::Shape(std::initializer_list<int64_t> sizes) {
  for (const int64_t size : sizes) push_back(size);
}

int64_t Shape::count() const { return std::accumulate(begin(), end(), int64_t{1}, std::multiplies<>()); }

int Shape::resolve(int axis) const {
  require(axis >= -rank_ && axis < rank_, "{} has no axis {}", *this, axis);
  return axis < 0 ? axis + rank_ : axis;
}

void Shape::insert(int position, int64_t size) {
  require(rank_ < max_rank, "a tensor has at most {} axes", max_rank);
  require(position >= 0 && position <= rank_, "{} has no place {} for a new axis", *this, position);
  for (int axis = rank_++; axis > position; --axis) sizes_[axis] = sizes_[axis - 1];
  sizes_[position] = size;
}

Shape Shape::with(int axis, int64_t size) const {
  Shape changed = *this;
  changed[axis] = size;
  return changed;
}

Shape Shape::without(int axis) const {
  const int dropped = resolve(axis);
  Shape rest;
  for (int i = 0; i < rank_; ++i) {
    if (i != dropped) rest.push_back(sizes_[i]);
  }
  return rest;
}

bool Shape::operator==(const Shape& other) const { return std::ranges::equal(*this, other); }

Shape contiguous_strides(const Shape& shape) {
  Shape strides = shape;
  int64_t step = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = step;
    step *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

bool broadcasts_to(const Shape& from, const Shape& to) {
  if (from.rank() > to.rank()) return false;
  for (int axis = -from.rank(); axis < 0; ++axis) {
    if (from[axis] != 1 && from[axis] != to[axis]) return false;
  }
  return true;
}

Shape broadcast(const Shape& a, const Shape& b) {
  if (a.rank() < b.rank()) return broadcast(b, a);
  Shape both = a;
  for (int axis = -b.rank(); axis < 0; ++axis) {
    if (both[axis] == 1) both[axis] = b[axis];
  }
  require(broadcasts_to(b, both), "{} and {} do not broadcast to one shape", a, b);
  return both;
}

}  // namespace upslope

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): fmt calls it on an object
fmt::format_context::iterator fmt::formatter<upslope::Shape>::format(const upslope::Shape& shape,
                                                                     format_context& context) const {
  return fmt::format_to(context.out(), "[{}]", fmt::join(shape.begin(), shape.end(), ", "));
}
