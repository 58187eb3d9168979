// libpng compresses each frame as a separate image. The frames' chunks are then joined into one PNG, which may be
// animated.

#include <arpa/inet.h>
#include <png.h>
#include <zlib.h>

#include <cstring>

#include "upslope/core/error.h"
#include "upslope/io/media/clip_writer.h"
#include "upslope/io/media/picture_bytes.h"

namespace upslope {
namespace {

constexpr size_t signature_bytes = 8;
constexpr size_t chunk_overhead = 12;  // a chunk's length, type and checksum

std::string words(std::initializer_list<int64_t> values) {
  std::string bytes;
  for (const int64_t value : values) {
    const uint32_t word = htonl(static_cast<uint32_t>(value));
    bytes.append(reinterpret_cast<const char*>(&word), sizeof(word));
  }
  return bytes;
}

std::string compress_pixels(int64_t height, int64_t width, int64_t channels, const void* pixels) {
  png_image image{};
  image.version = PNG_IMAGE_VERSION;
  image.width = static_cast<png_uint_32>(width);
  image.height = static_cast<png_uint_32>(height);
  image.format = channels == 4 ? PNG_FORMAT_RGBA : PNG_FORMAT_RGB;
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(image);
  std::string picture(size, 0);
  if (png_image_write_to_memory(&image, picture.data(), &size, 0, pixels, 0, nullptr) == 0) {
    throw Error("a PNG cannot be made: {}", &image.message[0]);
  }
  picture.resize(size);
  return picture;
}

class PngWriter final : public ClipWriter {
 public:
  PngWriter(PendingFile& file, ClipFormat format) : file_(&file), format_(std::move(format)) {}

  void add(std::span<const float> frame) override {
    const std::string picture =
        compress_pixels(format_.height, format_.width, format_.channels, to_bytes(frame).data());
    const bool first = frames_++ == 0;
    if (first) file_->write(picture.substr(0, signature_bytes));
    std::string pixels;
    for (size_t at = signature_bytes; at < picture.size();) {
      uint32_t length = 0;
      std::memcpy(&length, &picture[at], sizeof(length));
      const std::string type = picture.substr(at + 4, 4);
      const std::string data = picture.substr(at + 8, ntohl(length));
      if (type == "IDAT") {
        pixels += data;
      } else if (first && type != "IEND") {
        write_chunk(type, data);
      }
      at += chunk_overhead + data.size();
    }
    if (first && !format_.comment.empty()) write_text();
    if (format_.frames > 1) write_animation_control(first);
    first ? write_chunk("IDAT", pixels) : write_chunk("fdAT", words({sequence_++}) + pixels);
  }

  void finish() override { write_chunk("IEND", ""); }

 private:
  void write_text() {
    const std::string uncompressed_in_no_language(5, '\0');
    write_chunk("iTXt", "Title" + uncompressed_in_no_language + format_.title);
    write_chunk("iTXt", "Comment" + uncompressed_in_no_language + format_.comment);
  }

  void write_animation_control(bool first) {
    if (first) write_chunk("acTL", words({format_.frames, 0}));  // The 0 makes it loop for ever.
    const int64_t delay = (1 << 16) | format_.fps;  // The delay is the fraction 1 / fps, in two 16-bit halves.
    write_chunk("fcTL", words({sequence_++, format_.width, format_.height, 0, 0, delay}) + std::string(2, '\0'));
  }

  void write_chunk(const std::string& type, const std::string& data) {
    const std::string body = type + data;
    const auto checksum = static_cast<int64_t>(crc32_z(0, reinterpret_cast<const Bytef*>(body.data()), body.size()));
    file_->write(words({std::ssize(data)}) + body + words({checksum}));
  }

  PendingFile* file_;
  ClipFormat format_;
  int64_t frames_ = 0;
  int64_t sequence_ = 0;
};

}  // namespace

std::string encode_png(const Picture& picture) {
  return compress_pixels(picture.height, picture.width, 3, picture.pixels.data());
}

std::unique_ptr<ClipWriter> write_png(PendingFile& file, const ClipFormat& format) {
  return std::make_unique<PngWriter>(file, format);
}

}  // namespace upslope
