#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace upslope {

/// An 8-bit RGB image, whose pixels are [height, width, 3].
struct Picture {
  int64_t height = 0;
  int64_t width = 0;
  std::vector<uint8_t> pixels{};
  /// The opacity of each pixel, by which `pixels` are not multiplied. An opaque picture has none.
  std::vector<uint8_t> alpha{};
};

/// Makes a picture of pixels [height, width, 4].
Picture from_rgba(int64_t height, int64_t width, const uint8_t* rgba);
/// Composites a picture over a white background, which leaves it opaque.
Picture over_white(Picture picture);

/// Reads a PNG, JPEG or WebP file, upright and over white, as a viewer shows it. Any other file throws an InputError
/// that names `--image`.
Picture read_picture(const std::filesystem::path& path);

enum class Resampling : uint8_t { bicubic, lanczos };

/// Resizes to exactly this size, with the same result as Pillow's Image.resize.
Picture resize(const Picture& picture, int64_t height, int64_t width, Resampling resampling);

/// Cuts out the middle of a picture. An odd row or column that is left over comes off the bottom or the right.
Picture centre_crop(const Picture& picture, int64_t height, int64_t width);

}  // namespace upslope
