#include "upslope/models/draws.h"

#include "upslope/ops/elementwise.h"

namespace upslope {

Tensor Draws::sample(const Posterior& posterior) {
  return posterior.mean + posterior.deviation * normal(posterior.mean.shape());
}

}  // namespace upslope
