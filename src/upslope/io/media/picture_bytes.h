#pragma once

// Decodes and encodes image files that are held in memory.

#include <string>
#include <string_view>

#include "upslope/io/media/picture.h"

namespace upslope {

inline constexpr int64_t max_pixels_in_a_file = 200'000'000;

/// Reads all of an image's file or pipe. Error messages call it `origin`.
std::string read_picture_bytes(const std::filesystem::path& path, std::string_view origin);

/// An image's first frame, upright and with any alpha, and facts about the file that it came from.
struct LoadedPicture {
  Picture picture;
  std::string_view format;  // PNG, JPEG or WebP
  int64_t frames;
};

/// Error messages call the picture `origin`.
LoadedPicture load_picture(std::string_view bytes, std::string_view origin, int64_t max_pixels);
/// Loads a file that `flag` names.
LoadedPicture load_picture(const std::filesystem::path& path, std::string_view flag);

/// Returns whether the bytes start with the signature of PNG, JPEG or WebP.
bool is_decodable_picture(std::string_view bytes);

std::string encode_png(const Picture& picture);

}  // namespace upslope
