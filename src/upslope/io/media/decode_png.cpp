#include <png.h>

#include <array>
#include <charconv>
#include <cstring>
#include <memory>
#include <span>

#include "upslope/core/error.h"
#include "upslope/io/media/decoders.h"

namespace upslope {
namespace {

/// Decodes EXIF in ImageMagick's form, which has three header lines and then lines of hexadecimal digits.
std::string from_raw_profile(std::string_view text) {
  for (int line = 0; line < 3; ++line) text.remove_prefix(text.find('\n') + 1);
  std::string digits(text);
  std::erase(digits, '\n');
  std::string bytes;
  for (size_t at = 0; at + 2 <= digits.size(); at += 2) {
    uint8_t byte = 0;
    std::from_chars(&digits[at], &digits[at + 2], byte, 16);
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

/// Returns the data of a chunk that comes before the pixels. Most builds of libpng know neither acTL nor cICP.
std::string_view early_chunk(std::string_view file, std::string_view name) {
  constexpr size_t signature = 8;
  constexpr size_t framing = 12;  // a chunk's length, name and checksum
  for (size_t at = signature; at + framing <= file.size() && file.substr(at + 4, 4) != "IDAT";) {
    const size_t length = png_get_uint_32(reinterpret_cast<png_const_bytep>(&file[at]));
    if (file.substr(at + 4, 4) == name) return file.substr(at + 8, length);
    at += framing + length;
  }
  return {};
}

class PngReader {
 public:
  explicit PngReader(std::string_view bytes)
      : rest_(bytes),
        png_(png_create_read_struct(PNG_LIBPNG_VER_STRING, this, fail, [](png_structp, png_const_charp) {})),
        info_(png_create_info_struct(png_)) {}
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png_, &info_, nullptr); }

  StoredPicture read(int64_t max_pixels) {
    if (info_ == nullptr) throw std::bad_alloc();
    attempt([&] {
      constexpr png_uint_32 max_text_chunks = 64;  // Each text chunk may decompress to 8 MB.
      png_set_chunk_cache_max(png_, max_text_chunks);
      png_set_read_fn(png_, this, supply);
      png_read_info(png_, info_);
    });
    const int64_t height = png_get_image_height(png_, info_);
    const int64_t width = png_get_image_width(png_, info_);
    require_size_within_limit(height, width, max_pixels);

    // The buffer is not zeroed, so that a truncated file only uses memory for the pixels that it holds.
    const auto rgba = std::make_unique_for_overwrite<uint8_t[]>(height * width * 4);  // NOLINT(*-avoid-c-arrays)
    attempt([&] {
      png_set_expand(png_);
      png_set_scale_16(png_);
      png_set_gray_to_rgb(png_);
      png_set_add_alpha(png_, 0xffff, PNG_FILLER_AFTER);
      const int passes = png_set_interlace_handling(png_);
      png_read_update_info(png_, info_);
      for (int64_t row = 0; row < passes * height; ++row) png_read_row(png_, &rgba[row % height * width * 4], nullptr);
      png_read_end(png_, info_);
    });
    StoredPicture stored{.picture = from_rgba(height, width, rgba.get())};
    read_metadata(stored);
    return stored;
  }

 private:
  static void fail(png_structp png, png_const_charp message) {
    auto& reader = *static_cast<PngReader*>(png_get_error_ptr(png));
    std::strncpy(reader.failure_.data(), message, reader.failure_.size() - 1);
    std::longjmp(reader.escape_, 1);  // NOLINT(modernize-avoid-setjmp-longjmp)
  }

  static void supply(png_structp png, png_bytep into, size_t count) {
    std::string_view& rest = static_cast<PngReader*>(png_get_io_ptr(png))->rest_;
    if (count > rest.size()) png_error(png, "it is cut short");
    std::memcpy(into, rest.data(), count);
    rest.remove_prefix(count);
  }

  void attempt(const auto& work) {
    if (!run_with_setjmp(escape_, work)) throw Error("{}", failure_.data());
  }

  void read_metadata(StoredPicture& stored) const {
    png_textp chunks = nullptr;
    const int count = png_get_text(png_, info_, &chunks, nullptr);
    for (const png_text& chunk : std::span(chunks, count)) {
      if (std::string_view(chunk.key) == "XML:com.adobe.xmp") stored.xmp = chunk.text;
      if (std::string_view(chunk.key) == "Raw profile type exif") stored.exif = from_raw_profile(chunk.text);
    }
    png_uint_32 size = 0;
    png_bytep exif = nullptr;
    if (png_get_eXIf_1(png_, info_, &size, &exif) != 0) stored.exif.assign(exif, exif + size);
  }

  std::string_view rest_;
  std::jmp_buf escape_{};
  std::array<char, 200> failure_{};
  png_structp png_;
  png_infop info_;
};

}  // namespace

StoredPicture decode_png(std::string_view bytes, int64_t max_pixels) {
  constexpr char pq = 16;  // ITU-T H.273's numbers for transfer functions
  constexpr char hlg = 18;
  StoredPicture stored = PngReader(bytes).read(max_pixels);
  if (const std::string_view animation = early_chunk(bytes, "acTL"); animation.size() >= 4) {
    stored.frames = png_get_uint_32(reinterpret_cast<png_const_bytep>(animation.data()));
  }
  const std::string_view colour = early_chunk(bytes, "cICP");
  stored.is_hdr = colour.size() >= 2 && (colour[1] == pq || colour[1] == hlg);
  return stored;
}

}  // namespace upslope
