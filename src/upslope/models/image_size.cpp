#include "upslope/models/image_size.h"

#include <algorithm>
#include <cmath>

namespace upslope {

ImageSize ImageSize::rounded_down(int64_t multiple) const {
  return {std::max(height / multiple * multiple, multiple), std::max(width / multiple * multiple, multiple)};
}

ImageSize ImageSize::with_area(int64_t area, int64_t multiple) const {
  const double ratio = static_cast<double>(width) / static_cast<double>(height);
  const double exact_width = std::sqrt(static_cast<double>(area) * ratio);
  // A tie goes to the even multiple, as Python rounds.
  const auto nearest = [&](double side) {
    return std::max<int64_t>(std::llrint(side / static_cast<double>(multiple)), 1) * multiple;
  };
  return {nearest(exact_width / ratio), nearest(exact_width)};
}

ImageSize GivenSize::keeping_aspect_ratio(ImageSize shape, int64_t area, int64_t multiple) const {
  const auto scaled = [](int64_t value, int64_t own, int64_t other) {
    return static_cast<double>(value) * static_cast<double>(own) / static_cast<double>(other);
  };
  const auto side = [&](std::optional<int64_t> other_given, int64_t own, int64_t other) {
    if (!other_given) {
      return std::clamp<int64_t>(std::llround(std::sqrt(scaled(area, own, other))) / multiple * multiple, multiple,
                                 4096);
    }
    const int64_t multiples = std::llround(scaled(*other_given, own, other) / static_cast<double>(multiple));
    return std::clamp<int64_t>(multiples * multiple, multiple, 8192);
  };
  return or_else({side(width, shape.height, shape.width), side(height, shape.width, shape.height)});
}

}  // namespace upslope
