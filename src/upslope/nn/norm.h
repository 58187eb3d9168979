#pragma once

#include "upslope/nn/parameters.h"
#include "upslope/ops/norm.h"

namespace upslope::nn {

class LayerNorm {
 public:
  LayerNorm(const Parameters& parameters, int64_t width, float epsilon)
      : weight_(parameters.precise("weight", {width})), bias_(parameters.precise("bias", {width})), epsilon_(epsilon) {}

  Tensor operator()(const Tensor& x) const { return layer_norm(x, weight_, bias_, epsilon_); }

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

}  // namespace upslope::nn
