#include "upslope/engine/preview.h"

#include <algorithm>
#include <cmath>

#include "upslope/core/copy.h"
#include "upslope/io/media/clip_writer.h"

namespace upslope {

Picture preview_of(const Tensor& latents, const Decoder& decoder) {
  constexpr int64_t most_cells = 32;  // The limit is on each side of the subsampled latents.
  // An odd step keeps each latent's place within a 2x2 patch, by which some VAEs normalise it.
  const int64_t step = divide_up(std::max(latents.size(3), latents.size(4)), most_cells) | 1;
  Shape shape = latents.shape().with(2, 1);
  Shape strides = latents.strides();
  for (const int axis : {3, 4}) {
    shape[axis] = divide_up(shape[axis], step);
    strides[axis] *= step;
  }
  Picture picture{};
  LocalCommunicator alone;
  decoder.decode(contiguous(latents.strided(shape, strides, latents.offset())), alone, {}, [&](const Tensor& frame) {
    picture = {frame.size(0), frame.size(1)};
    const std::vector<float> levels = frame.size(2) == 4 ? over_white(frame.to_host()) : frame.to_host();
    for (const float level : levels) picture.pixels.push_back(static_cast<uint8_t>(std::lround(255 * level)));
  });
  return picture;
}

}  // namespace upslope
