#pragma once

// Convolutions over one frame at a time. A frame is [batch, 1, height, width, channels].

#include <map>

#include "upslope/nn/parameters.h"

namespace upslope::nn {

/// Repeats each pixel in a 2x2 square.
Tensor upsample_nearest_2x(const Tensor& frame);

/// A convolution with a square kernel, padded to keep the frame's size.
class Convolution2d {
 public:
  Convolution2d(const Parameters& parameters, int64_t in, int64_t out, int64_t size);

  Tensor operator()(const Tensor& frame, const Tensor& residual = {}) const;
  /// Convolves with a stride of 2, after padding one row of zeros below and one column on the right.
  Tensor downsample_2x(const Tensor& frame) const;

 private:
  Tensor weight_;
  Tensor bias_;
};

class CausalConvolution;

/// The earlier frames that one clip's causal convolutions still need, like diffusers' feat_cache.
class FrameHistory {
 public:
  /// A clip of one frame has only zeros in its past, so it keeps nothing, and its convolutions are 2D.
  explicit FrameHistory(int64_t frames) : is_picture_(frames == 1) {}

 private:
  friend class CausalConvolution;

  struct Ring {
    Tensor frames;
    int64_t seen = 0;
  };

  bool is_picture_;
  std::map<const CausalConvolution*, Ring> rings_;
};

/// A causal 3D convolution over the newest frame and those before it, with zeros before the first frame.
///
/// Input frames stay where they were written, in a ring buffer. The weights are rotated in time to match, since they
/// are far smaller than the frames. A device with `copies_views` would copy the whole ring for each frame, so it gets
/// the frames in order instead, and may be given several at once.
class CausalConvolution {
 public:
  /// `kernel` is [frames, height, width].
  CausalConvolution(const Parameters& parameters, int64_t in, int64_t out, const Shape& kernel);

  /// Returns where to write the next input, which is shaped like `frame`, before calling advance().
  Tensor next_input(const Tensor& frame, FrameHistory& history) const;
  Tensor advance(FrameHistory& history, const Tensor& residual = {}) const;

  /// Copies `frame` to next_input(), and then calls advance().
  Tensor operator()(const Tensor& frame, FrameHistory& history) const;
  /// Adds a frame to the history without computing an output, which gives a stride in time.
  void remember(const Tensor& frame, FrameHistory& history) const;

 private:
  Tensor weight_;
  Tensor bias_;
};

}  // namespace upslope::nn
