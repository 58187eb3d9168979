#include "upslope/train/data/buckets.h"

#include <algorithm>

namespace upslope::train {

// Each new size costs a card some new kernels, so the sides go in steps of about 3%.
ImageSize Buckets::size_for(ImageSize shape) const {
  const int64_t token = geometry.spatial_scale * geometry.patch;
  const int64_t step = token * std::max<int64_t>(resolution / 32 / token, 1);
  const ImageSize size = shape.with_area(resolution * resolution, step);
  const int64_t longer = std::max(size.height, size.width);
  const int64_t most = token * geometry.most_patches;
  if (longer <= most) return size;
  return ImageSize{size.height * most / longer, size.width * most / longer}.rounded_down(token);
}

std::vector<ClipFit> Buckets::windows_of(const ClipExtent& clip) const {
  const auto [height, width] = size_for({clip.height, clip.width});
  const int64_t group = std::max<int64_t>(geometry.temporal_scale, 1);
  const int64_t length = std::min(((clip.frames - 1) / group * group) + 1, most_frames);
  // A few frames that are left over are not worth a window that would almost repeat another.
  const int64_t count =
      length < most_frames ? 1 : std::clamp<int64_t>(divide_up(clip.frames - (length / 4), length), 1, most_windows);
  std::vector<ClipFit> windows;
  windows.reserve(static_cast<size_t>(count));
  for (int64_t i = 0; i < count; ++i)
    windows.push_back({height, width, length, fps, i * (clip.frames - length) / std::max<int64_t>(count - 1, 1)});
  return windows;
}

}  // namespace upslope::train
