#pragma once

#include "upslope/models/training_info.h"
#include "upslope/ops/elementwise.h"

namespace upslope::train {

/// Converts a model's first latents, [..., channels, frames, height, width], between a dataset's scale and the
/// transformer's.
class LatentStatistics {
 public:
  LatentStatistics(const TrainingInfo& info, Device& device)
      : mean_(by_channel(info.latents_mean, device)), deviation_(by_channel(info.latents_deviation, device)) {}

  Tensor normalised(const Tensor& stored) const { return mean_ ? (stored - mean_) / deviation_ : stored; }
  Tensor stored(const Tensor& normalised) const { return mean_ ? (normalised * deviation_) + mean_ : normalised; }

 private:
  static Tensor by_channel(const std::vector<float>& values, Device& device) {
    return values.empty() ? Tensor() : Tensor::from_host(values, {std::ssize(values), 1, 1, 1}, device);
  }

  Tensor mean_;
  Tensor deviation_;
};

}  // namespace upslope::train
