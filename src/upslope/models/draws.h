#pragma once

#include <functional>

#include "upslope/models/vae/vae.h"

namespace upslope {

/// One prompt's random generator. Successive draws equal those of a torch.Generator with the prompt's seed, on every
/// rank. In a dry run they have only shapes.
class Draws {
 public:
  explicit Draws(std::function<Tensor(const Shape&)> draw) : draw_(std::move(draw)) {}

  /// Returns torch.randn(shape) in fp32. A pipeline that draws in another layout is followed by permuting the result.
  Tensor normal(const Shape& shape) { return draw_(shape); }
  /// Samples a VAE's posterior, with one draw of its shape.
  Tensor sample(const Posterior& posterior);

 private:
  std::function<Tensor(const Shape&)> draw_;
};

}  // namespace upslope
