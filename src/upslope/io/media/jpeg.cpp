#include <array>
#include <cstdio>
#include <cstdlib>

// clang-format off
#include <jpeglib.h>
// clang-format on

#include "upslope/core/error.h"
#include "upslope/io/media/clip_writer.h"
#include "upslope/io/media/decoders.h"

namespace upslope {
namespace {

class JpegWriter final : public ClipWriter {
 public:
  JpegWriter(PendingFile& file, ClipFormat format) : file_(&file), format_(std::move(format)) {
    jpeg_.err = jpeg_std_error(&errors_);
    jpeg_.client_data = &escape_;
    errors_.error_exit = [](j_common_ptr jpeg) {
      std::longjmp(*static_cast<std::jmp_buf*>(jpeg->client_data), 1);  // NOLINT(modernize-avoid-setjmp-longjmp)
    };
  }
  JpegWriter(const JpegWriter&) = delete;
  JpegWriter& operator=(const JpegWriter&) = delete;
  ~JpegWriter() override { jpeg_destroy_compress(&jpeg_); }

  void add(std::span<const float> frame) override {
    std::string pixels = format_.channels == 4 ? to_bytes(over_white(frame)) : to_bytes(frame);
    if (!run_with_setjmp(escape_, [&] { compress(reinterpret_cast<JSAMPLE*>(pixels.data())); })) {
      std::array<char, JMSG_LENGTH_MAX> message{};
      errors_.format_message(reinterpret_cast<j_common_ptr>(&jpeg_), message.data());
      throw Error("a JPEG cannot be made: {}", message.data());
    }
    const std::unique_ptr<unsigned char, decltype(&std::free)> bytes(compressed_, std::free);
    file_->write({reinterpret_cast<const char*>(bytes.get()), size_});
  }

  void finish() override {}

 private:
  void compress(JSAMPLE* pixels) {
    jpeg_create_compress(&jpeg_);
    jpeg_mem_dest(&jpeg_, &compressed_, &size_);
    jpeg_.image_width = static_cast<JDIMENSION>(format_.width);
    jpeg_.image_height = static_cast<JDIMENSION>(format_.height);
    jpeg_.input_components = 3;
    jpeg_.in_color_space = JCS_RGB;
    jpeg_set_defaults(&jpeg_);
    jpeg_set_quality(&jpeg_, format_.quality, TRUE);
    jpeg_.optimize_coding = TRUE;
    jpeg_.comp_info[0].h_samp_factor = jpeg_.comp_info[0].v_samp_factor = 1;
    jpeg_start_compress(&jpeg_, TRUE);

    constexpr size_t longest_segment = 65533;
    for (size_t at = 0; at < format_.comment.size(); at += longest_segment) {
      const std::string_view part = std::string_view(format_.comment).substr(at, longest_segment);
      jpeg_write_marker(&jpeg_, JPEG_COM, reinterpret_cast<const JOCTET*>(part.data()),
                        static_cast<unsigned>(part.size()));
    }
    for (int64_t y = 0; y < format_.height; ++y) {
      JSAMPLE* row = pixels + (y * format_.width * 3);
      jpeg_write_scanlines(&jpeg_, &row, 1);
    }
    jpeg_finish_compress(&jpeg_);
  }

  PendingFile* file_;
  ClipFormat format_;
  jpeg_compress_struct jpeg_{};
  jpeg_error_mgr errors_{};
  std::jmp_buf escape_{};
  unsigned char* compressed_ = nullptr;  // libjpeg allocates this with malloc.
  size_t size_ = 0;
};

}  // namespace

std::unique_ptr<ClipWriter> write_jpeg(PendingFile& file, const ClipFormat& format) {
  return std::make_unique<JpegWriter>(file, format);
}

}  // namespace upslope
