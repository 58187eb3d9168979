#include "upslope/models/flux2/references.h"

#include <algorithm>
#include <cmath>

#include "upslope/options/message.h"

namespace upslope::flux2 {

ImageSize within_megapixel(const Picture& picture) {
  const double scale = std::min(std::sqrt(1024.0 * 1024 / static_cast<double>(picture.height * picture.width)), 1.0);
  const auto scaled = [&](int64_t side) {
    return std::max<int64_t>(static_cast<int64_t>(static_cast<double>(side) * scale), 1);
  };
  return {scaled(picture.height), scaled(picture.width)};
}

Picture scaled_down(const Picture& picture) {
  const ImageSize size = within_megapixel(picture);
  return resize(picture, size.height, size.width, Resampling::lanczos);
}

Picture as_reference(const Picture& picture, int64_t multiple) {
  const ImageSize size = within_megapixel(picture).rounded_down(multiple);
  return centre_crop(scaled_down(picture), size.height, size.width);
}

void require_usable_reference(const Picture& picture, int64_t multiple) {
  constexpr Field flag{"image"};
  constexpr int64_t most_ratio = 8;
  const int64_t least = std::max<int64_t>(64, multiple);
  const auto [shorter, longer] = std::minmax(picture.height, picture.width);
  require_option(shorter >= least, "{} is {}x{}, but a reference needs sides of at least {} pixels. Give a larger one",
                 flag, picture.width, picture.height, least);
  require_option(longer <= most_ratio * shorter,
                 "{} is {}x{}, but a reference's aspect ratio can be at most {} to 1. Crop it", flag, picture.width,
                 picture.height, most_ratio);
}

}  // namespace upslope::flux2
