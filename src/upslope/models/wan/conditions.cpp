#include "upslope/models/wan/conditions.h"

#include <algorithm>
#include <ranges>

#include "upslope/core/copy.h"
#include "upslope/models/pixels.h"

namespace upslope::wan {
namespace {

constexpr float black = -1;
constexpr float mid_grey = 0;
constexpr float white = 1;

std::vector<float> plain_frame(ImageSize size, float value) {
  std::vector<float> values(size.height * size.width * 3, value);
  return values;
}

/// Returns the first `count` frames of an input, in which one picture stands for all. Without the input, every value is
/// `otherwise`.
Frames clip_of(const Inputs& inputs, const std::string& name, int64_t count, ImageSize size, float otherwise) {
  if (!inputs.contains(name)) {
    return {count, size.height, size.width, [=](int64_t /*index*/) { return plain_frame(size, otherwise); }};
  }
  const Frames given = frames_of(inputs.at(name), size);
  return {count, size.height, size.width, [given](int64_t index) { return given.frame(given.count == 1 ? 0 : index); }};
}

/// Returns the first `count` frames of `video` where the mask is nearer to `kept`, which is black or white, and else
/// mid-grey. Each colour of the mask applies to that colour of the video.
Frames masked(const Frames& video, const Frames& mask, float kept, int64_t count) {
  return {count, video.height, video.width, [=](int64_t index) {
            std::vector<float> values = video.frame(index);
            std::ranges::transform(values, mask.frame(index), values.begin(),
                                   [&](float value, float shade) { return shade * kept > 0 ? value : mid_grey; });
            return values;
          }};
}

/// Makes a channel of each pixel that a latent covers, from the nearest frame's red. Greys stay grey here.
Tensor folded(const Frames& mask, const Shape& shape, Device& device) {
  const int64_t side = mask.height / shape[3];
  const float step = static_cast<float>(mask.count) / static_cast<float>(shape[2]);
  std::vector<float> values(shape.count());
  for (int64_t frame = 0; frame < shape[2]; ++frame) {
    const std::vector<float> shades = mask.frame(static_cast<int64_t>((static_cast<float>(frame) + 0.5F) * step));
    for (int64_t y = 0; y < mask.height; ++y) {
      for (int64_t x = 0; x < mask.width; ++x) {
        const int64_t plane = ((((y % side) * side) + (x % side)) * shape[2]) + frame;
        values[(((plane * shape[3]) + (y / side)) * shape[4]) + (x / side)] =
            (shades[((y * mask.width) + x) * 3] + 1) / 2;
      }
    }
  }
  return Tensor::from_host(values, shape, device);
}

/// Fits a picture into the middle of a white frame. As in diffusers, its sides are first rounded down to a `multiple`.
std::vector<float> letterboxed(const Picture& picture, ImageSize size, int64_t multiple) {
  const ImageSize from = ImageSize::of(picture).rounded_down(multiple);
  const double scale = std::min(static_cast<double>(size.height) / static_cast<double>(from.height),
                                static_cast<double>(size.width) / static_cast<double>(from.width));
  const auto scaled = [&](int64_t side) {
    return std::max<int64_t>(static_cast<int64_t>(static_cast<double>(side) * scale), 1);
  };
  const ImageSize to{scaled(from.height), scaled(from.width)};
  const std::vector<float> inner = interpolate_bilinear(frames_of({&picture, 1}, from).frame(0), from, to);
  const int64_t corner = ((size.height - to.height) / 2 * size.width) + ((size.width - to.width) / 2);
  std::vector<float> frame = plain_frame(size, white);
  for (int64_t y = 0; y < to.height; ++y) {
    std::copy_n(&inner[y * to.width * 3], to.width * 3, &frame[(corner + (y * size.width)) * 3]);
  }
  return frame;
}

/// Returns the number of the control clip's frames that a job reads. Up to `group` - 1 frames too many add no latent
/// frame, but diffusers samples the mask across them too.
int64_t control_frames(const Inputs& inputs, int64_t wanted, int64_t group, Listener& listener) {
  if (!inputs.contains("video")) return wanted;
  const int64_t given = std::ssize(inputs.at("video"));
  if (given != wanted) {
    listener.warn(Message::format("{} has {} frames and the result {}, so {}", Field{"video"}, given, wanted,
                                  given > wanted ? "its end is not used" : "the result's end has no control"));
  }
  return given < wanted + group ? given : wanted;
}

}  // namespace

Tensor frame_condition(const Inputs& inputs, const Settings& settings, const Geometry& geometry, const Encode& encode) {
  const ImageSize size{settings.height, settings.width};
  const int64_t count = settings.num_frames;
  const Frames first = frames_of(inputs.at("image"), size);
  const Frames last = clip_of(inputs, "last_image", 1, size, mid_grey);
  const Tensor latents = encode({count, size.height, size.width, [&](int64_t index) {
                                   if (index == 0) return first.frame(0);
                                   return index == count - 1 ? last.frame(0) : plain_frame(size, mid_grey);
                                 }});
  return with_frame_mask(latents, geometry, inputs.contains("last_image"));
}

// The mask has a channel for each frame within a latent frame, which is 1 where that frame is given.
Tensor with_frame_mask(const Tensor& latents, const Geometry& geometry, bool has_last_frame) {
  const Tensor mask = zeros({latents.shape().with(1, geometry.temporal_scale), DType::f32}, latents.device());
  fill(mask.narrow(2, 0, 1), 1);
  if (has_last_frame) fill(mask.narrow(2, mask.size(2) - 1, 1).narrow(1, mask.size(1) - 1, 1), 1);
  return concatenate(std::array{mask, latents}, 1);
}

Tensor vace_condition(const Inputs& inputs, const Settings& settings, const Geometry& geometry, const Encode& encode,
                      const EncodeContext& context) {
  const ImageSize size{settings.height, settings.width};
  const int64_t group = geometry.temporal_scale;
  const int64_t side = geometry.spatial_scale;
  const int64_t count = control_frames(inputs, settings.num_frames, group, *context.listener);
  const int64_t encoded = ((count - 1) / group * group) + 1;
  const Frames video = clip_of(inputs, "video", count, size, mid_grey);
  const Frames mask = clip_of(inputs, "mask", count, size, white);

  const Tensor inactive = encode(masked(video, mask, black, encoded));
  const Tensor reactive = inputs.contains("video") ? encode(masked(video, mask, white, encoded)) : inactive;
  Device& device = inactive.device();
  const Shape shape = inactive.shape().with(1, side * side);
  const Tensor shades = context.is_dry_run ? Tensor({shape, DType::f32}, device) : folded(mask, shape, device);
  Tensor control = concatenate(std::array{inactive, reactive, shades}, 1);
  if (!inputs.contains("reference_image")) return control;

  // The last reference comes first, as in diffusers. Each fills only the inactive channels.
  std::vector<Tensor> frames;
  for (const Picture& picture : inputs.at("reference_image") | std::views::reverse) {
    const Tensor latents =
        encode({1, size.height, size.width, [&](int64_t /*index*/) { return letterboxed(picture, size, side); }});
    const Tensor& frame = frames.emplace_back(zeros({control.shape().with(2, 1), DType::f32}, device));
    copy(latents, frame.narrow(1, 0, geometry.channels));
  }
  frames.push_back(control);
  return concatenate(frames, 2);
}

}  // namespace upslope::wan
