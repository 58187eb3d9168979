#include "upslope/io/media/picture.h"

#include <fcntl.h>

#include <algorithm>
#include <array>

#include "upslope/core/error.h"
#include "upslope/core/interrupt.h"
#include "upslope/io/descriptor.h"
#include "upslope/io/media/decoders.h"
#include "upslope/io/media/orientation.h"
#include "upslope/io/media/picture_bytes.h"

namespace upslope {
namespace {

using namespace std::string_view_literals;

constexpr size_t max_bytes = size_t{256} << 20;

struct Format {
  size_t offset;
  std::string_view signature;
  std::string_view name;
  StoredPicture (*decode)(std::string_view, int64_t) = nullptr;
};

constexpr auto formats = std::to_array<Format>({{0, "\x89PNG", "PNG", decode_png},
                                                {0, "\xff\xd8\xff", "JPEG", decode_jpeg},
                                                {8, "WEBP", "WebP", decode_webp},
                                                {4, "ftypavi", "AVIF"},
                                                {4, "ftyphe", "HEIC"},
                                                {4, "ftypmif1", "HEIF"},
                                                {4, "ftyp", "video"},
                                                {0, "GIF8", "GIF"},
                                                {0, "BM", "BMP"},
                                                {0, "II*\0"sv, "TIFF or camera raw"},
                                                {0, "MM\0*"sv, "TIFF or camera raw"},
                                                {0, "\xff\x0a", "JPEG XL"},
                                                {4, "JXL ", "JPEG XL"},
                                                {4, "jP  ", "JPEG 2000"},
                                                {0, "8BPS", "Photoshop"},
                                                {0, "%PDF", "PDF"},
                                                {0, "<", "SVG or HTML"}});

const Format* format_of(std::string_view bytes) {
  return std::ranges::find_if(formats, [&](const Format& each) {
    return bytes.size() > each.offset && bytes.substr(each.offset).starts_with(each.signature);
  });
}

}  // namespace

void require_size_within_limit(int64_t height, int64_t width, int64_t max_pixels) {
  if (height * width <= max_pixels) return;
  throw PictureTooLarge(fmt::format("{}x{} pixels; the limit is {} million", width, height, max_pixels / 1'000'000));
}

Picture from_rgba(int64_t height, int64_t width, const uint8_t* rgba) {
  Picture picture{height, width, std::vector<uint8_t>(height * width * 3), std::vector<uint8_t>(height * width)};
  for (int64_t i = 0; i < height * width; ++i, rgba += 4) {
    std::copy_n(rgba, 3, &picture.pixels[i * 3]);
    picture.alpha[i] = rgba[3];
  }
  if (std::ranges::all_of(picture.alpha, [](uint8_t alpha) { return alpha == 255; })) {
    picture.alpha = std::vector<uint8_t>();
  }
  return picture;
}

Picture over_white(Picture picture) {
  for (size_t i = 0; i < 3 * picture.alpha.size(); ++i) {
    picture.pixels[i] = static_cast<uint8_t>(255 - (((255 - picture.pixels[i]) * picture.alpha[i / 3] + 127) / 255));
  }
  return {picture.height, picture.width, std::move(picture.pixels)};
}

// The file is not memory-mapped, since it may be a pipe.
std::string read_picture_bytes(const std::filesystem::path& path, std::string_view origin) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string bytes;
  std::array<char, 1 << 16> block{};
  const off_t size = file ? lseek(file.number(), 0, SEEK_END) : 0;
  if (size > 0) lseek(file.number(), 0, SEEK_SET);
  while (file) {
    throw_if_interrupted();
    const ssize_t count = read(file.number(), block.data(), block.size());
    if (count == 0) return bytes;
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) break;
    bytes.append(block.data(), static_cast<size_t>(count));
    require_input(std::cmp_less_equal(std::max<int64_t>(size, std::ssize(bytes)), max_bytes),
                  "{} is over the limit of {} MiB. Save it smaller", origin, max_bytes >> 20);
  }
  throw InputError("{} cannot be read: {}. Check the path", origin, system_reason());
}

bool is_decodable_picture(std::string_view bytes) {
  const Format* format = format_of(bytes);
  return format != formats.end() && format->decode != nullptr;
}

Picture read_picture(const std::filesystem::path& path) { return over_white(load_picture(path, "image").picture); }

LoadedPicture load_picture(const std::filesystem::path& path, std::string_view flag) {
  const std::string origin = fmt::format("--{} {}", flag, path.native());
  return load_picture(read_picture_bytes(path, origin), origin, max_pixels_in_a_file);
}

LoadedPicture load_picture(std::string_view bytes, std::string_view origin, int64_t max_pixels) {
  require_input(!bytes.empty(), "{} is empty. Copy or save it again", origin);
  const Format* format = format_of(bytes);
  require_input(format != formats.end(), "{} is not a PNG, JPEG or WebP picture. Save it as one of those", origin);
  require_input(format->decode != nullptr, "{} is {}, which is not supported. Save it as PNG, JPEG or WebP", origin,
                format->name);
  StoredPicture stored;
  try {
    stored = format->decode(bytes, max_pixels);
  } catch (const PictureTooLarge& error) {
    throw InputError("{} has {}. Scale it down", origin, error.what());
  } catch (const Error& error) {
    throw InputError("{} cannot be decoded as {}: {}. Copy or save it again", origin, format->name, error.what());
  }
  require_input(!stored.is_hdr, "{} is an HDR picture (PQ or HLG). Save it in sRGB", origin);
  return {turn_upright(std::move(stored.picture), orientation(stored.exif, stored.xmp)), format->name, stored.frames};
}

}  // namespace upslope
