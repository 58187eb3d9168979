#include "upslope/nn/convolution.h"

#include <utility>

#include "upslope/core/copy.h"
#include "upslope/core/memory_format.h"
#include "upslope/ops/convolution.h"

namespace upslope::nn {
namespace {

std::array<int64_t, 3> same_size_padding(const Tensor& weight) { return {0, weight.size(2) / 2, weight.size(3) / 2}; }

/// Repeats each element along the axis of rows, and along the axis of columns that follows it.
Tensor repeat_2x(const Tensor& x, int rows) {
  const Tensor blocks = x.unsqueeze(rows + 2).unsqueeze(rows + 1);
  const Tensor repeated = contiguous(blocks.expand(blocks.shape().with(rows + 1, 2).with(rows + 3, 2)));
  return repeated.flatten(rows + 2, rows + 3).flatten(rows, rows + 1);
}

}  // namespace

Tensor upsample_nearest_2x(const Tensor& frame) {
  if (!is_channels_first(frame)) return repeat_2x(frame, 2);
  return repeat_2x(frame.permute({0, 4, 1, 2, 3}), 3).permute({0, 2, 3, 4, 1});
}

Convolution2d::Convolution2d(const Parameters& parameters, int64_t in, int64_t out, int64_t size)
    : weight_(parameters.prepare(parameters.weight("weight", {out, in, size, size}).with_row_shape({in, 1, size, size}),
                                 WeightUse::convolution)),
      bias_(parameters.prepare(parameters.weight("bias", {out}), WeightUse::bias)) {}

Tensor Convolution2d::operator()(const Tensor& frame, const Tensor& residual) const {
  return convolution(frame, weight_, bias_, {.padding = same_size_padding(weight_), .residual = residual});
}

Tensor Convolution2d::downsample_2x(const Tensor& frame) const {
  const Tensor padded =
      zeros({frame.shape().with(2, frame.size(2) + 1).with(3, frame.size(3) + 1), frame.dtype()}, frame.device());
  copy(frame, padded.narrow(2, 0, frame.size(2)).narrow(3, 0, frame.size(3)));
  return convolution(padded, weight_, bias_, {.stride = {1, 2, 2}});
}

CausalConvolution::CausalConvolution(const Parameters& parameters, int64_t in, int64_t out, const Shape& kernel)
    : weight_(parameters.prepare(parameters.weight("weight", {out, in, kernel[0], kernel[1], kernel[2]}),
                                 WeightUse::convolution)),
      bias_(parameters.prepare(parameters.weight("bias", {out}), WeightUse::bias)) {}

Tensor CausalConvolution::next_input(const Tensor& frame, FrameHistory& history) const {
  const int64_t taps = weight_.size(1);
  FrameHistory::Ring& ring = history.rings_[this];
  if (history.is_picture_) return ring.frames = Tensor({frame.shape(), frame.dtype()}, frame.device());
  if (frame.device().traits().copies_views) {
    const Tensor before =
        std::exchange(ring.frames, {{frame.shape().with(1, taps - 1 + frame.size(1)), frame.dtype()}, frame.device()});
    const Tensor past = ring.frames.narrow(1, 0, taps - 1);
    before ? copy(before.narrow(1, before.size(1) - past.size(1), past.size(1)), past) : fill(past, 0);
    return ring.frames.narrow(1, taps - 1, frame.size(1));
  }
  if (!ring.frames) ring.frames = zeros({frame.shape().with(1, taps), frame.dtype()}, frame.device());
  return ring.frames.narrow(1, ring.seen % taps, 1);
}

Tensor CausalConvolution::advance(FrameHistory& history, const Tensor& residual) const {
  const int64_t taps = weight_.size(1);
  FrameHistory::Ring& ring = history.rings_.at(this);
  if (history.is_picture_) {
    return convolution(std::exchange(ring.frames, {}), contiguous(weight_.narrow(1, taps - 1, 1)), bias_,
                       {.padding = same_size_padding(weight_), .residual = residual});
  }
  const int64_t oldest = weight_.device().traits().copies_views ? 0 : ++ring.seen % taps;
  const Tensor rotated =
      oldest == 0
          ? weight_
          : concatenate(std::array{weight_.narrow(1, taps - oldest, oldest), weight_.narrow(1, 0, taps - oldest)}, 1);
  return convolution(ring.frames, rotated, bias_, {.padding = same_size_padding(weight_), .residual = residual});
}

Tensor CausalConvolution::operator()(const Tensor& frame, FrameHistory& history) const {
  copy(frame, next_input(frame, history));
  return advance(history);
}

void CausalConvolution::remember(const Tensor& frame, FrameHistory& history) const {
  if (history.is_picture_) return;
  copy(frame, next_input(frame, history));
  ++history.rings_.at(this).seen;
}

}  // namespace upslope::nn
