#include "upslope/models/vae/encoding.h"

#include "upslope/core/copy.h"
#include "upslope/core/error.h"
#include "upslope/core/shape_device.h"

namespace upslope::vae {

void require_encodable(const Frames& frames, int64_t multiple, const WeightSource& weights) {
  require_input(weights.has("encoder.conv_in.weight"),
                "this model's VAE has only a decoder, so it cannot encode a picture. Give --vae a file that has the "
                "encoder too");
  require_input(frames.count > 0 && frames.height > 0 && frames.width > 0 && frames.height % multiple == 0 &&
                    frames.width % multiple == 0,
                "the VAE cannot encode {} frames of {}x{}. Each side must be a multiple of {}", frames.count,
                frames.width, frames.height, multiple);
}

Tensor upload_rows(const Frames& frames, int64_t index, const Range& rows, int64_t channels, Placement placement) {
  const Shape shape{rows.count, frames.width, channels};
  Device& device = *placement.device;
  // The planner tries many counts of strips, and each strip would prepare every frame again.
  if (dynamic_cast<ShapeDevice*>(&device) != nullptr) return cast(Tensor({shape, DType::f32}, device), placement.dtype);
  const std::vector<float> values = frames.frame(index);
  const int64_t row = frames.width * channels;
  require<Error>(std::ssize(values) == frames.height * row, "a frame of {}x{} with {} channels cannot have {} values",
                 frames.width, frames.height, channels, values.size());
  return cast(Tensor::from_host(std::span(values).subspan(rows.first * row, rows.count * row), shape, device),
              placement.dtype);
}

}  // namespace upslope::vae
