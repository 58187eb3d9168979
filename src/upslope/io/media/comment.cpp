#include "upslope/io/media/comment.h"

#include <endian.h>

#include "upslope/io/formats/byte_reader.h"
#include "upslope/io/media/xmp.h"

namespace upslope {
namespace {

using namespace std::string_view_literals;

std::string png_comment(ByteReader file) {
  // The zeros mean that the text is uncompressed and has no language tag.
  constexpr std::string_view start = "Comment\0\0\0\0\0"sv;
  file.bytes(8);
  while (!file.rest().empty()) {
    const uint32_t length = be32toh(file.number<uint32_t>());
    const std::string_view type = file.bytes(4);
    const std::string_view data = file.bytes(length);
    if (type == "iTXt" && data.starts_with(start)) return std::string(data.substr(start.size()));
    if (type == "IEND") break;
    file.bytes(4);
  }
  return "";
}

std::string gif_comment(ByteReader file) {
  const auto skip_palette = [&](uint8_t flags) { file.bytes((flags & 0x80) == 0 ? 0 : 6U << (flags & 7)); };
  skip_palette(static_cast<uint8_t>(file.bytes(13)[10]));
  for (char kind = file.number<char>(); kind != ';'; kind = file.number<char>()) {
    if (kind == ',') skip_palette(static_cast<uint8_t>(file.bytes(9)[8]));
    const bool is_comment = file.number<uint8_t>() == 0xfe && kind == '!';
    std::string text;
    for (auto block = file.counted<uint8_t>(); !block.empty(); block = file.counted<uint8_t>()) text += block;
    if (is_comment) return text;
  }
  return "";
}

/// A long comment is cut into several segments, which all come before the pixels.
std::string jpeg_comment(ByteReader file) {
  constexpr uint8_t marker_start = 0xff;
  constexpr uint8_t comment = 0xfe;
  constexpr uint8_t start_of_scan = 0xda;
  std::string text;
  file.bytes(2);
  while (file.number<uint8_t>() == marker_start) {
    const auto marker = file.number<uint8_t>();
    if (marker == start_of_scan || marker == marker_start) break;
    const std::string_view data = file.bytes(be16toh(file.number<uint16_t>()) - uint64_t{2});
    if (marker == comment) text += data;
  }
  return text;
}

std::string webp_comment(ByteReader file) {
  file.bytes(4);
  ByteReader chunks(file.counted<uint32_t>());
  chunks.bytes(4);
  while (!chunks.rest().empty()) {
    const std::string_view type = chunks.bytes(4);
    const std::string_view data = chunks.counted<uint32_t>();
    if (type == "XMP ") return description_in_xmp(data);
    chunks.bytes(data.size() % 2);
  }
  return "";
}

/// Returns the contents of the first box of this type, or an empty string if there is none.
std::string_view mp4_box(std::string_view bytes, std::string_view wanted) {
  for (ByteReader boxes(bytes); !boxes.rest().empty();) {
    const uint64_t size = be32toh(boxes.number<uint32_t>());
    const std::string_view type = boxes.bytes(4);
    if (size == 0) return type == wanted ? boxes.rest() : "";
    const std::string_view contents = boxes.bytes(size == 1 ? be64toh(boxes.number<uint64_t>()) - 16 : size - 8);
    if (type == wanted) return contents;
  }
  return "";
}

std::string mp4_comment(std::string_view bytes) {
  // Each pair is a box's type and the number of bytes of flags that come before its contents.
  for (const auto& [type, flags] :
       {std::pair{"moov", 0}, {"udta", 0}, {"meta", 4}, {"ilst", 0}, {"\251cmt", 0}, {"data", 8}}) {
    bytes = mp4_box(bytes, type);
    bytes.remove_prefix(std::min<size_t>(flags, bytes.size()));
  }
  return std::string(bytes);
}

}  // namespace

std::optional<std::string> comment_in(std::string_view bytes) {
  if (bytes.starts_with("\x89PNG")) return png_comment(ByteReader(bytes));
  if (bytes.starts_with("GIF8")) return gif_comment(ByteReader(bytes));
  if (bytes.starts_with("\xff\xd8\xff")) return jpeg_comment(ByteReader(bytes));
  if (bytes.starts_with("RIFF") && bytes.substr(0, 12).ends_with("WEBP")) return webp_comment(ByteReader(bytes));
  if (bytes.size() > 4 && bytes.substr(4).starts_with("ftyp")) return mp4_comment(bytes);
  return std::nullopt;
}

}  // namespace upslope
