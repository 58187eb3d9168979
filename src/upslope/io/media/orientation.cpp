#include "upslope/io/media/orientation.h"

#include <algorithm>
#include <optional>

namespace upslope {
namespace {

using namespace std::string_view_literals;

std::optional<int> from_exif(std::string_view tiff) {
  constexpr size_t orientation_tag = 0x112;
  constexpr size_t entry_bytes = 12;  // a tag, a type, a count and a value
  constexpr size_t long_type = 4;
  while (tiff.starts_with("Exif\0\0"sv)) tiff.remove_prefix(6);
  if (!tiff.starts_with("II") && !tiff.starts_with("MM")) return std::nullopt;
  const auto number = [&](size_t at, size_t bytes) {
    size_t value = 0;
    for (size_t i = 0; i < bytes && at + bytes <= tiff.size(); ++i) {
      value = (value << 8) | static_cast<unsigned char>(tiff[at + (tiff[0] == 'M' ? i : bytes - 1 - i)]);
    }
    return value;
  };
  const size_t directory = number(4, 4);
  for (size_t i = 0; i < number(directory, 2); ++i) {
    const size_t entry = directory + 2 + (i * entry_bytes);
    if (number(entry, 2) != orientation_tag) continue;
    return static_cast<int>(number(entry + 8, number(entry + 2, 2) == long_type ? 4 : 2));
  }
  return std::nullopt;
}

int from_xmp(std::string_view xmp) {
  for (const std::string_view key : {"tiff:Orientation=\"", "tiff:Orientation>"}) {
    const size_t at = xmp.find(key);
    if (at != std::string_view::npos && at + key.size() < xmp.size()) return xmp[at + key.size()] - '0';
  }
  return 1;
}

}  // namespace

int orientation(std::string_view exif, std::string_view xmp) {
  const int number = from_exif(exif).value_or(from_xmp(xmp));
  return number >= 1 && number <= 8 ? number : 1;
}

Picture turn_upright(Picture picture, int orientation) {
  if (orientation == 1) return picture;
  const bool transposed = orientation >= 5;
  const bool last_column_first = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool last_row_first = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  Picture upright{.height = transposed ? picture.width : picture.height,
                  .width = transposed ? picture.height : picture.width,
                  .pixels = std::vector<uint8_t>(picture.pixels.size()),
                  .alpha = std::vector<uint8_t>(picture.alpha.size())};
  for (int64_t row = 0; row < picture.height; ++row) {
    for (int64_t column = 0; column < picture.width; ++column) {
      const int64_t y = last_row_first ? picture.height - 1 - row : row;
      const int64_t x = last_column_first ? picture.width - 1 - column : column;
      const int64_t place = transposed ? (x * upright.width) + y : (y * upright.width) + x;
      std::copy_n(&picture.pixels[((row * picture.width) + column) * 3], 3, &upright.pixels[place * 3]);
      if (!picture.alpha.empty()) upright.alpha[place] = picture.alpha[(row * picture.width) + column];
    }
  }
  return upright;
}

}  // namespace upslope
