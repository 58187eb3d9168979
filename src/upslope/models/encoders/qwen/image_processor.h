#pragma once

#include <span>

#include "upslope/io/media/picture.h"
#include "upslope/models/encoders/qwen/config.h"
#include "upslope/models/encoders/qwen/layers.h"

namespace upslope::qwen {

/// transformers' Qwen2VLImageProcessor, which both vision towers use.
class ImageProcessor {
 public:
  /// An empty `processor` stands for the one that is published with such a tower.
  ImageProcessor(const Config& processor, const VisionConfig& tower);

  /// Resizes a picture to whole tokens, and to within the limits on its area. This is smart_resize.
  Picture fit(const Picture& picture) const;

  /// Returns the normalised pixels of a fitted picture's patches, as fp32 [1, patches, 3 * frames * patch * patch].
  Tensor pixels_of(const Picture& fitted, std::span<const Position> patches, Device& device) const;

 private:
  int64_t patch_;
  int64_t frames_;
  int64_t token_side_;
  bool resizes_;
  double min_pixels_;
  double max_pixels_;
  std::array<float, 3> mean_{};  // These two are on the scale of the bytes.
  std::array<float, 3> deviation_{};
};

}  // namespace upslope::qwen
