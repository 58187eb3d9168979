#include <webp/demux.h>

#include <memory>

#include "upslope/core/error.h"
#include "upslope/io/media/decoders.h"

namespace upslope {
namespace {

std::string chunk(const WebPDemuxer* file, const char* name) {
  WebPChunkIterator found{};
  if (WebPDemuxGetChunk(file, name, 1, &found) == 0) return "";
  std::string bytes(found.chunk.bytes, found.chunk.bytes + found.chunk.size);
  WebPDemuxReleaseChunkIterator(&found);
  return bytes;
}

}  // namespace

// libwebp's animation decoder reads still images too.
void decode_webp_frames(std::string_view bytes, int64_t max_pixels,
                        const std::function<bool(StoredPicture, int)>& show) {
  const WebPData data{.bytes = reinterpret_cast<const uint8_t*>(bytes.data()), .size = bytes.size()};
  const std::unique_ptr<WebPDemuxer, decltype(&WebPDemuxDelete)> file(WebPDemux(&data), WebPDemuxDelete);
  require<Error>(file != nullptr, "it is cut short or damaged");
  const int64_t height = WebPDemuxGetI(file.get(), WEBP_FF_CANVAS_HEIGHT);
  const int64_t width = WebPDemuxGetI(file.get(), WEBP_FF_CANVAS_WIDTH);
  require_size_within_limit(height, width, max_pixels);

  const std::unique_ptr<WebPAnimDecoder, decltype(&WebPAnimDecoderDelete)> decoder(WebPAnimDecoderNew(&data, nullptr),
                                                                                   WebPAnimDecoderDelete);
  for (int start = 0, end = 0;; start = end) {
    uint8_t* rgba = nullptr;
    require<Error>(decoder && WebPAnimDecoderGetNext(decoder.get(), &rgba, &end) != 0, "it is damaged");
    StoredPicture frame{.picture = from_rgba(height, width, rgba)};
    frame.exif = chunk(file.get(), "EXIF");
    frame.xmp = chunk(file.get(), "XMP ");
    frame.frames = WebPDemuxGetI(file.get(), WEBP_FF_FRAME_COUNT);
    if (!show(std::move(frame), end - start) || WebPAnimDecoderHasMoreFrames(decoder.get()) == 0) return;
  }
}

StoredPicture decode_webp(std::string_view bytes, int64_t max_pixels) {
  StoredPicture first;
  decode_webp_frames(bytes, max_pixels, [&](StoredPicture frame, int /*milliseconds*/) {
    first = std::move(frame);
    return false;
  });
  return first;
}

}  // namespace upslope
