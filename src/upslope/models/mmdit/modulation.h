#pragma once

#include <optional>
#include <string>

#include "upslope/nn/blocks.h"
#include "upslope/nn/linear.h"

namespace upslope::mmdit {

/// Computes every block's adaLN shifts, scales and gates from the timestep, the pooled prompt and any guidance
/// embedding. They do not depend on the latents, so each layer computes them for all steps in one product.
class Modulation {
 public:
  struct Layer {
    std::string name;
    int64_t rows;  // The layer outputs this many vectors of the model's width.
  };
  /// Each block's modulation layers. Their rows are concatenated in this order.
  using Layers = std::vector<std::vector<Layer>>;

  /// `pooled_width` is 0 for a model that has no pooled prompt.
  Modulation(const nn::Parameters& parameters, const Layers& layers, int64_t width, int64_t pooled_width,
             bool takes_guidance, nn::BlockOffloader& offloader);

  /// Returns fp32 [steps, the rows of all this rank's blocks, width].
  Tensor operator()(std::span<const float> timesteps, const Tensor& pooled, double guidance_scale) const;
  /// Selects one block's rows from the result of operator().
  Tensor of_block(const Tensor& all, int64_t index) const {
    return all.narrow(1, starts_[index], starts_[index + 1] - starts_[index]);
  }
  /// Returns the image's rows of x after the final adaptive norm.
  Tensor for_head(const Tensor& x, const Tensor& all, const SequenceShard& shard) const;

 private:
  /// This rank's tensor-parallel shard of a layer: the outputs `own`, out of `all`.
  struct Share {
    nn::Linear layer;
    Range own;
    int64_t all;
  };

  Placement placement_;
  int64_t width_;
  nn::Mlp timestep_embedder_;
  std::optional<nn::Mlp> guidance_embedder_;
  std::optional<nn::Mlp> text_embedder_;
  nn::Blocks<std::vector<Share>> layers_;
  std::vector<int64_t> starts_{0};
};

}  // namespace upslope::mmdit
