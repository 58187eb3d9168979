#include "upslope/engine/mask.h"

#include <algorithm>

#include "upslope/models/pixels.h"

namespace upslope {
namespace {

constexpr Field mask_flag{"mask"};
constexpr uint8_t half_transparent = 127;

/// A mask may have another resolution than its picture, so its sides may be off by the rounding of one pixel.
bool has_same_shape(const Picture& a, const Picture& b) {
  return std::abs((a.width * b.height) - (a.height * b.width)) <= std::max({a.width, a.height, b.width, b.height});
}

/// Counts of a mask's pixels, over all of its frames.
struct MaskCounts {
  int64_t all = 0;
  int64_t white = 0;
  int64_t mid_tones = 0;  // These are judged by their green.
  int64_t transparent = 0;
  int64_t white_if_transparent = 0;  // These pixels are both white and transparent, or neither.
  uint8_t least_alpha = 255;
  uint8_t most_alpha = 0;

  explicit MaskCounts(std::span<const Picture> frames) {
    for (const Picture& frame : frames) {
      const std::vector<float> values = binary_mask(frame, ImageSize::of(frame));
      all += std::ssize(values);
      for (size_t i = 0; i < values.size(); ++i) {
        const uint8_t alpha = frame.alpha.empty() ? 255 : frame.alpha[i];
        white += values[i] > 0 ? 1 : 0;
        mid_tones += std::abs(frame.pixels[(3 * i) + 1] - 128) < 96 ? 1 : 0;
        transparent += alpha <= half_transparent ? 1 : 0;
        white_if_transparent += (values[i] > 0) == (alpha <= half_transparent) ? 1 : 0;
        least_alpha = std::min(least_alpha, alpha);
        most_alpha = std::max(most_alpha, alpha);
      }
    }
  }
};

/// Whether a mask is the picture itself with a part erased, as ComfyUI's mask editor and OpenAI's users save one.
bool is_erased_copy(const Picture& mask, const Picture& picture) {
  constexpr int64_t tolerance = 8;  // Resizing or a JPEG's loss may change the mean pixel by this many levels.
  if (std::ranges::none_of(mask.alpha, [](uint8_t alpha) { return alpha <= half_transparent; })) return false;
  const Picture original =
      resize({picture.height, picture.width, picture.pixels}, mask.height, mask.width, Resampling::bicubic);
  int64_t compared = 0;
  int64_t difference = 0;
  int64_t mid_tones = 0;
  for (size_t i = 0; i < mask.pixels.size(); ++i) {
    if (mask.alpha[i / 3] < 255) continue;
    ++compared;
    difference += std::abs(mask.pixels[i] - original.pixels[i]);
    mid_tones += mask.pixels[i] > tolerance && mask.pixels[i] < 255 - tolerance ? 1 : 0;
  }
  // White strokes over a white part of the picture match it too, but are no copy of it.
  return mid_tones > 0 && difference <= tolerance * compared;
}

/// A mask is read by its colours, as in diffusers. This refuses it, or warns, where they may not be what was meant.
void check_colours(std::span<const Picture> mask, Listener& listener) {
  const MaskCounts counts(mask);
  // An erased part and a stroke on an empty layer both look like this, and they mean the opposite.
  require_option((counts.white > 0 && counts.white < counts.all) || counts.least_alpha == counts.most_alpha,
                 "{} has its shape only in its transparency, which could mark what to repaint or what to keep. Save it "
                 "as white on black, where white is repainted",
                 mask_flag);
  const int64_t disagreeing = std::min(counts.white_if_transparent, counts.all - counts.white_if_transparent);
  if (counts.white == 0) {
    listener.warn(Message::format("{} has no white, so nothing is repainted", mask_flag));
  } else if (counts.transparent > 0 && disagreeing > counts.all / 50) {
    listener.warn(Message::format("{} has transparent parts, which are not read: its white is repainted", mask_flag));
  } else if (counts.mid_tones > counts.all / 3) {
    listener.warn(
        Message::format("{} is far from black and white: all that is lighter than mid-grey is repainted", mask_flag));
  }
}

}  // namespace

Picture mask_of_transparency(const Picture& picture, uint8_t most_alpha) {
  Picture mask{picture.height, picture.width, std::vector<uint8_t>(picture.pixels.size())};
  for (size_t i = 0; i < 3 * picture.alpha.size(); ++i) mask.pixels[i] = picture.alpha[i / 3] <= most_alpha ? 255 : 0;
  return mask;
}

void settle_mask(Inputs& inputs, const Model& model, Listener& listener) {
  const std::string start = model.start_input();
  require_option(inputs.contains(start), "{} has nothing to repaint. Give {} too", mask_flag, Field{start});
  std::vector<Picture>& mask = inputs.at("mask");
  std::vector<Picture>& masked = inputs.at(start);
  require_option(has_same_shape(mask[0], masked[0]), "{} is {}x{}, but {} is {}x{}. Give a mask of the same shape",
                 mask_flag, mask[0].width, mask[0].height, Field{start}, masked[0].width, masked[0].height);
  require_option(mask.size() == 1 || mask.size() == masked.size(),
                 "{} has {} frames, but {} has {}. Give a mask with as many, or one picture for all", mask_flag,
                 mask.size(), Field{start}, masked.size());
  if (is_erased_copy(mask[0], masked[0])) {
    listener.warn(Message::format("{} is {} with a part erased, so that part is repainted", mask_flag, Field{start}));
    // Where one file is given for both, its alpha only marks the part, and the colours under it are the picture's.
    for (size_t i = 0; i < mask.size(); ++i) {
      if (masked[i].alpha == mask[i].alpha) masked[i].alpha.clear();
      mask[i] = mask_of_transparency(mask[i], half_transparent);
    }
    return;
  }
  check_colours(mask, listener);
  for (Picture& frame : mask) frame.alpha.clear();
}

}  // namespace upslope
