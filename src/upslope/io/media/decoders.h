#pragma once

#include <csetjmp>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "upslope/io/media/picture.h"

namespace upslope {

/// A picture as its file stores it, with the notes that may say how to turn it.
struct StoredPicture {
  Picture picture{};
  std::string exif{};
  std::string xmp{};
  int64_t frames = 1;  // `picture` is the first
  bool is_transparent = false;
  bool is_hdr = false;
};

// Each throws an Error that says what is wrong with the bytes.
StoredPicture decode_png(std::string_view bytes, int64_t most_pixels);
StoredPicture decode_jpeg(std::string_view bytes, int64_t most_pixels);
StoredPicture decode_webp(std::string_view bytes, int64_t most_pixels);

/// Gives each frame of an animation, and the milliseconds that it lasts, until `show` returns false.
void play_webp(std::string_view bytes, int64_t most_pixels, const std::function<bool(StoredPicture, int)>& show);

/// A size in a header that is past the limit.
class PictureTooLarge : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

void require_size_within_limit(int64_t height, int64_t width, int64_t most_pixels);

/// From four bytes a pixel, the last of which is opacity.
StoredPicture over_white(int64_t height, int64_t width, const uint8_t* rgba);

/// False where a C library gave up and jumped to `escape`. The jump runs no destructors, so `work` must need none.
template <class Work>
bool completes(std::jmp_buf& escape, const Work& work) {
  if (setjmp(escape) != 0) return false;  // NOLINT(modernize-avoid-setjmp-longjmp): libpng and libjpeg require it
  work();
  return true;
}

}  // namespace upslope
