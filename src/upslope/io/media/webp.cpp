// Each frame is compressed as a picture of its own. libwebp's animation encoder would merge frames that look alike, and
// so change their number.

#include <webp/encode.h>
#include <webp/mux.h>

#include "upslope/core/error.h"
#include "upslope/io/media/clip_writer.h"
#include "upslope/io/media/xmp.h"

namespace upslope {
namespace {

class WebpWriter final : public ClipWriter {
 public:
  WebpWriter(PendingFile& file, ClipFormat format) : file_(&file), format_(std::move(format)) {}

  void add(std::span<const float> frame) override {
    uint8_t* bytes = nullptr;
    const size_t size = compress(to_bytes(frame), &bytes);
    const Buffer owner(bytes, WebPFree);
    require<Error>(size > 0, "a WebP of {}x{} cannot be made. Try a lower --output_quality, or another format",
                   format_.width, format_.height);
    WebPMuxFrameInfo info{};
    info.bitstream = {.bytes = bytes, .size = size};
    info.id = WEBP_CHUNK_ANMF;
    info.blend_method = WEBP_MUX_NO_BLEND;
    info.duration = start_of_frame(frames_ + 1) - start_of_frame(frames_);
    ++frames_;
    check(format_.frames == 1 ? WebPMuxSetImage(mux_.get(), &info.bitstream, 1)
                              : WebPMuxPushFrame(mux_.get(), &info, 1));
  }

  void finish() override {
    const WebPMuxAnimParams endless{.bgcolor = 0, .loop_count = 0};
    if (format_.frames > 1) check(WebPMuxSetAnimationParams(mux_.get(), &endless));
    if (!format_.comment.empty()) {
      const std::string xmp = xmp_with_description(format_.comment);
      const WebPData chunk{.bytes = reinterpret_cast<const uint8_t*>(xmp.data()), .size = xmp.size()};
      check(WebPMuxSetChunk(mux_.get(), "XMP ", &chunk, 1));
    }
    WebPData whole{};
    check(WebPMuxAssemble(mux_.get(), &whole));
    const std::unique_ptr<WebPData, decltype(&WebPDataClear)> owner(&whole, WebPDataClear);
    file_->write({reinterpret_cast<const char*>(whole.bytes), whole.size});
  }

 private:
  using Buffer = std::unique_ptr<uint8_t, decltype(&WebPFree)>;

  static void check(WebPMuxError error) {
    require<Error>(error == WEBP_MUX_OK, "a WebP cannot be made: libwebp gave error {}", static_cast<int>(error));
  }

  /// WebP counts whole milliseconds. Rounding each frame's start keeps the clip's length right.
  int start_of_frame(int64_t frame) const {
    return static_cast<int>(((frame * 1000) + (format_.fps / 2)) / format_.fps);
  }

  size_t compress(const std::string& frame, uint8_t** bytes) const {
    const auto* pixels = reinterpret_cast<const uint8_t*>(frame.data());
    const auto width = static_cast<int>(format_.width);
    const auto height = static_cast<int>(format_.height);
    const auto stride = static_cast<int>(format_.width * format_.channels);
    const bool has_alpha = format_.channels == 4;
    if (format_.quality == 100)
      return (has_alpha ? WebPEncodeLosslessRGBA : WebPEncodeLosslessRGB)(pixels, width, height, stride, bytes);
    return (has_alpha ? WebPEncodeRGBA : WebPEncodeRGB)(pixels, width, height, stride,
                                                        static_cast<float>(format_.quality), bytes);
  }

  PendingFile* file_;
  ClipFormat format_;
  std::unique_ptr<WebPMux, decltype(&WebPMuxDelete)> mux_{WebPMuxNew(), WebPMuxDelete};
  int64_t frames_ = 0;
};

}  // namespace

std::unique_ptr<ClipWriter> write_webp(PendingFile& file, const ClipFormat& format) {
  return std::make_unique<WebpWriter>(file, format);
}

}  // namespace upslope
