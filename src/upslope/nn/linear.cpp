#include "upslope/nn/linear.h"

namespace upslope::nn {

Linear::Linear(std::span<const Parameters> layers, const LinearShape& shape) {
  Shape stored{shape.out, shape.in};
  for (const int64_t size : shape.kernel) stored.push_back(size);

  std::vector<Weight> weights;
  std::vector<Weight> biases;
  for (const Parameters& layer : layers) {
    weights.push_back(layer.weight("weight", stored).with_row_shape({shape.in * shape.kernel.count()}));
    if (shape.bias) biases.push_back(layer.weight("bias", {shape.out}));
  }
  weight_ = Matrix(Weight::stack(weights), layers[0].placement());
  if (shape.bias) bias_ = layers[0].prepare(Weight::stack(biases), WeightUse::bias);
}

}  // namespace upslope::nn
