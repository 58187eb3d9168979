#pragma once

// The sizes and lengths that clips of any shape are fitted to.

#include "upslope/io/media/clip_reader.h"
#include "upslope/models/model.h"

namespace upslope::train {

struct Buckets {
  int64_t resolution;  // Each bucket has about the area of a square of this side.
  int64_t most_frames;
  int64_t most_windows;
  int64_t fps;
  Geometry geometry;

  /// Returns the bucket that is nearest to this aspect ratio.
  ImageSize size_for(ImageSize shape) const;
  /// Returns the windows of a clip. A short one has one, of as many frames as the model can take. Those of a long one
  /// are spread evenly from its start to its end.
  std::vector<ClipFit> windows_of(const ClipExtent& clip) const;
};

}  // namespace upslope::train
