#pragma once

#include "upslope/nn/operand.h"
#include "upslope/nn/parameters.h"
#include "upslope/ops/norm.h"

namespace upslope::nn {

class LayerNorm {
 public:
  LayerNorm(const Parameters& parameters, int64_t width, float epsilon)
      : weight_(parameters.precise("weight", {width})), bias_(parameters.precise("bias", {width})), epsilon_(epsilon) {}

  Tensor operator()(const Tensor& x) const { return layer_norm(x, weight_, bias_, epsilon_); }
  /// Returns the same norm as a linear layer's input, so that it can be fused with quantisation.
  Operand operand(const Tensor& x) const {
    return {x, [this, x] { return (*this)(x); },
            [this, x](Quantization to) { return layer_norm_quantized(x, weight_, bias_, epsilon_, to); }};
  }

 private:
  Tensor weight_;
  Tensor bias_;
  float epsilon_;
};

class GroupNorm {
 public:
  GroupNorm(const Parameters& parameters, int64_t channels, int64_t groups, float epsilon)
      : weight_(parameters.precise("weight", {channels})),
        bias_(parameters.precise("bias", {channels})),
        groups_(groups),
        epsilon_(epsilon) {}

  Tensor operator()(const Tensor& x, Activation activation = Activation::none) const {
    return group_norm(x, weight_, bias_, groups_, epsilon_, activation);
  }

  // The rest is for one picture whose pixels are split into parts, across the ranks of a group.

  /// Each member is fp32 [groups, 1].
  struct Moments {
    Tensor count;
    Tensor mean;
    Tensor squared_deviations;
  };
  /// The norm with the whole picture's statistics, as an fp32 scale and shift for each channel.
  struct Affine {
    Tensor scale;
    Tensor shift;

    Tensor operator()(const Tensor& x, Activation activation) const;
  };
  Moments moments(const Tensor& part) const;
  Affine pooled(std::span<const Moments> parts, Communicator& group) const;

 private:
  Tensor weight_;
  Tensor bias_;
  int64_t groups_;
  float epsilon_;
};

class RmsNorm {
 public:
  RmsNorm(Tensor weight, float epsilon) : weight_(std::move(weight)), epsilon_(epsilon) {}
  RmsNorm(const Parameters& parameters, int64_t width, float epsilon)
      : RmsNorm(parameters.precise("weight", {width}), epsilon) {}

  Tensor operator()(const Tensor& x, const RmsNormOptions& options = {}) const {
    return rms_norm(x, weight_, epsilon_, options);
  }

 private:
  Tensor weight_;
  float epsilon_;
};

/// An RMS norm over channels that are sharded by tensor parallelism. This rank has only the channels in `own`.
class ShardedRmsNorm {
 public:
  ShardedRmsNorm(const Parameters& parameters, int64_t width, const Range& own, float epsilon)
      : weight_(own.of(parameters.precise("weight", {width}), 0)),
        width_(width),
        epsilon_(epsilon),
        group_(parameters.group()) {}

  Tensor operator()(const Tensor& x) const {
    return rescale_to_global_rms(x.count() == 0 ? x : rms_norm(x, weight_, epsilon_), x);
  }

  const Tensor& weight() const { return weight_; }
  /// `y` must be a linear function of an RMS norm over only this rank's channels of `x`. Rescales it to what a norm
  /// over all channels would give.
  Tensor rescale_to_global_rms(const Tensor& y, const Tensor& x) const;

 private:
  Tensor weight_;
  int64_t width_;
  float epsilon_;
  Communicator* group_;
};

}  // namespace upslope::nn
