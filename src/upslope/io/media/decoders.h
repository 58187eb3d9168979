#pragma once

#include <csetjmp>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "upslope/io/media/picture.h"

namespace upslope {

/// An image as its file stores it, with the EXIF and XMP metadata that may give its orientation.
struct StoredPicture {
  Picture picture{};
  std::string exif{};
  std::string xmp{};
  int64_t frames = 1;  // the number in the file, of which `picture` is the first
  bool is_hdr = false;
};

// Each decoder throws an Error that says what is wrong with the bytes.
StoredPicture decode_png(std::string_view bytes, int64_t max_pixels);
StoredPicture decode_jpeg(std::string_view bytes, int64_t max_pixels);
StoredPicture decode_webp(std::string_view bytes, int64_t max_pixels);

/// Calls `show` with each frame of an animation and its duration in milliseconds, until `show` returns false.
void decode_webp_frames(std::string_view bytes, int64_t max_pixels,
                        const std::function<bool(StoredPicture, int)>& show);

/// Thrown when an image's header gives a size that is over the limit.
class PictureTooLarge : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

void require_size_within_limit(int64_t height, int64_t width, int64_t max_pixels);

/// Runs `work`, and returns false if a C library failed and called longjmp to `escape`. The jump runs no destructors,
/// so `work` must need none.
template <class Work>
bool run_with_setjmp(std::jmp_buf& escape, const Work& work) {
  if (setjmp(escape) != 0) return false;  // NOLINT(modernize-avoid-setjmp-longjmp): libpng and libjpeg require it
  work();
  return true;
}

}  // namespace upslope
