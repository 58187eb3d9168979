// Writes PNG files, which may be animated. A frame is compressed in strips of rows, side by side.

#include <arpa/inet.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "upslope/core/error.h"
#include "upslope/io/host_threads.h"
#include "upslope/io/media/clip_writer.h"
#include "upslope/io/media/picture_bytes.h"

namespace upslope {
namespace {

constexpr size_t strip_bytes = size_t{96} << 10;  // The strips do not depend on the cores, so neither does the file.
constexpr size_t lanes = 16;                      // The compiler vectorises loops of this fixed length.

/// Writes the bytes of a picture's row.
using RowReader = std::function<void(size_t row, std::span<uint8_t> bytes)>;

std::string words(std::initializer_list<int64_t> values) {
  std::string bytes;
  for (const int64_t value : values) {
    const uint32_t word = htonl(static_cast<uint32_t>(value));
    bytes.append(reinterpret_cast<const char*>(&word), sizeof(word));
  }
  return bytes;
}

std::string png_chunk(std::string_view type, std::string_view data) {
  std::string chunk = words({std::ssize(data)});
  chunk.reserve(data.size() + 12);
  chunk.append(type).append(data);
  chunk += words({static_cast<int64_t>(crc32_z(0, reinterpret_cast<const Bytef*>(&chunk[4]), chunk.size() - 4))});
  return chunk;
}

/// Returns the start of a file with 8-bit sRGB pixels, with alpha if there are four channels.
std::string png_header(int64_t height, int64_t width, int64_t channels) {
  const std::string format{8, channels == 4 ? '\6' : '\2', 0, 0, 0};
  return "\x89PNG\r\n\x1a\n" + png_chunk("IHDR", words({width, height}) + format) + png_chunk("sRGB", {"\0", 1});
}

/// Applies PNG's Paeth filter to `lanes` bytes. Each row's pointer is to the pixel on their left.
void filter_paeth(const uint8_t* row, const uint8_t* above, size_t channels, uint8_t* filtered) {
  const auto distance = [](int difference) {
    return std::max(static_cast<int16_t>(difference), static_cast<int16_t>(-difference));
  };
  std::array<uint8_t, lanes> result{};
  for (size_t i = 0; i < lanes; ++i) {
    const uint8_t left = row[i];
    const uint8_t up = above[i + channels];
    const uint8_t corner = above[i];
    const int16_t to_left = distance(up - corner);
    const int16_t to_up = distance(left - corner);
    const int16_t to_corner = distance(left + up - (2 * corner));
    const uint8_t other = to_up <= to_corner ? up : corner;
    result[i] = static_cast<uint8_t>(row[i + channels] - (to_left <= std::min(to_up, to_corner) ? left : other));
  }
  std::memcpy(filtered, result.data(), lanes);
}

/// Returns the rows from `first` to `end` as PNG's scanlines.
std::vector<uint8_t> scanlines(size_t first, size_t end, size_t row_bytes, size_t channels, const RowReader& read) {
  constexpr uint8_t paeth = 4;
  std::vector<uint8_t> row(channels + row_bytes + lanes);  // A pixel of zeros lies on the left.
  std::vector<uint8_t> above = row;
  if (first > 0) read(first - 1, std::span(above).subspan(channels, row_bytes));
  const size_t size = (end - first) * (1 + row_bytes);
  std::vector<uint8_t> lines(size + lanes);
  for (size_t y = first; y < end; ++y) {
    read(y, std::span(row).subspan(channels, row_bytes));
    uint8_t* const line = &lines[(y - first) * (1 + row_bytes)];
    line[0] = paeth;
    for (size_t x = 0; x < row_bytes; x += lanes) filter_paeth(&row[x], &above[x], channels, line + 1 + x);
    std::swap(row, above);
  }
  lines.resize(size);
  return lines;
}

/// Returns a part of a deflate stream that ends on a whole byte. It looks for runs only, since longer matches are rare
/// in a filtered photograph, and searching for them takes most of zlib's time.
std::string deflated(std::span<uint8_t> bytes, bool is_last) {
  z_stream stream{};
  require<Error>(deflateInit2(&stream, 1, Z_DEFLATED, -MAX_WBITS, 8, Z_RLE) == Z_OK, "a PNG cannot be made: no memory");
  const std::unique_ptr<z_stream, decltype(&deflateEnd)> end(&stream, deflateEnd);
  std::string part(deflateBound(&stream, bytes.size()) + 16, 0);  // The bound leaves out the flush's marker.
  stream.next_in = bytes.data();
  stream.avail_in = static_cast<uInt>(bytes.size());
  stream.next_out = reinterpret_cast<Bytef*>(part.data());
  stream.avail_out = static_cast<uInt>(part.size());
  const int status = deflate(&stream, is_last ? Z_FINISH : Z_SYNC_FLUSH);
  require<Error>(status == (is_last ? Z_STREAM_END : Z_OK) && stream.avail_out > 0, "a PNG cannot be made: {}",
                 zError(status));
  part.resize(stream.total_out);
  return part;
}

/// Returns a frame's zlib stream.
std::string compress_pixels(size_t height, size_t width, size_t channels, const RowReader& read) {
  struct Strip {
    std::string part;
    uLong checksum;
    size_t bytes;
  };
  const size_t rows = std::max<size_t>(strip_bytes / (width * channels), 1);
  std::vector<Strip> strips((height + rows - 1) / rows);
  parallel_for(strips.size(), [&](size_t i) {
    std::vector<uint8_t> lines =
        scanlines(i * rows, std::min((i + 1) * rows, height), width * channels, channels, read);
    strips[i] = {deflated(lines, i + 1 == strips.size()), adler32_z(1, lines.data(), lines.size()), lines.size()};
  });
  std::string stream = "\x78\x01";
  uLong checksum = 1;
  for (const Strip& strip : strips) {
    stream += strip.part;
    checksum = adler32_combine(checksum, strip.checksum, static_cast<z_off_t>(strip.bytes));
  }
  stream += words({static_cast<int64_t>(checksum)});
  return stream;
}

class PngWriter final : public ClipWriter {
 public:
  PngWriter(PendingFile& file, ClipFormat format) : file_(&file), format_(std::move(format)) {}

  void add(std::span<const float> frame) override {
    const auto read = [&](size_t row, std::span<uint8_t> bytes) {
      std::memcpy(bytes.data(), to_bytes(frame.subspan(row * bytes.size(), bytes.size())).data(), bytes.size());
    };
    const std::string pixels = compress_pixels(format_.height, format_.width, format_.channels, read);
    const bool first = frames_++ == 0;
    if (first) file_->write(png_header(format_.height, format_.width, format_.channels));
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

  void write_chunk(std::string_view type, std::string_view data) { file_->write(png_chunk(type, data)); }

  PendingFile* file_;
  ClipFormat format_;
  int64_t frames_ = 0;
  int64_t sequence_ = 0;
};

}  // namespace

std::string encode_png(const Picture& picture) {
  const auto read = [&](size_t row, std::span<uint8_t> bytes) {
    std::memcpy(bytes.data(), &picture.pixels[row * bytes.size()], bytes.size());
  };
  return png_header(picture.height, picture.width, 3) +
         png_chunk("IDAT", compress_pixels(picture.height, picture.width, 3, read)) + png_chunk("IEND", "");
}

std::unique_ptr<ClipWriter> write_png(PendingFile& file, const ClipFormat& format) {
  return std::make_unique<PngWriter>(file, format);
}

}  // namespace upslope
