#include "upslope/io/layouts/part_weights.h"

namespace upslope {
namespace {

Shape squeezed(const Shape& shape) {
  Shape rest;
  for (const int64_t size : shape) {
    if (size != 1) rest.push_back(size);
  }
  return rest;
}

}  // namespace

StoredRows StoredRows::rows(int64_t start, int64_t count) const {
  StoredRows part = *this;
  part.first_row += start;
  part.shape[0] = count;
  return part;
}

bool StoredRows::fits(const Shape& wanted) const { return squeezed(shape) == squeezed(wanted); }

Weight StoredRows::weight(const Shape& as) const {
  Weight whole = shape == tensor.shape ? tensor.weight(as)
                                       : tensor.weight().rows(first_row, shape[0]).with_row_shape(as.without(0));
  if (!swaps_halves) return whole;
  const int64_t half = as[0] / 2;
  return Weight::stack(std::array{whole.rows(half, as[0] - half), whole.rows(0, half)});
}

Weight PartWeight::weight(const Shape& as) const {
  Weight updated = base.weight(as);
  for (const Update& update : updates) {
    const auto up = std::make_shared<Weight>(update.up.weight(update.down ? update.up.shape : as));
    const auto down = update.down ? std::make_shared<Weight>(update.down->weight()) : nullptr;
    updated = updated.with_update({.first_row = 0, .factor = update.factor, .up = up, .down = down});
  }
  return updated;
}

}  // namespace upslope
