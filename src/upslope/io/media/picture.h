#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace upslope {

/// Eight bits for each of red, green and blue: [height, width, 3].
struct Picture {
  int64_t height = 0;
  int64_t width = 0;
  std::vector<uint8_t> pixels{};
};

/// A PNG, JPEG or WebP file as a viewer shows it. Anything else is an InputError that names `--image`.
Picture read_picture(const std::filesystem::path& path);

enum class Resampling : uint8_t { bicubic, lanczos };

/// Stretched to this size, as Pillow does it.
Picture resize(const Picture& picture, int64_t height, int64_t width, Resampling resampling);

}  // namespace upslope
