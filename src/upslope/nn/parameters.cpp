#include "upslope/nn/parameters.h"

#include "upslope/core/copy.h"
#include "upslope/nn/matrix.h"

namespace upslope::nn {

Parameters Parameters::operator/(std::string_view name) const {
  Parameters inner = *this;
  inner.prefix_.append(name).push_back('.');
  return inner;
}

Parameters Parameters::in(DType dtype) const {
  Parameters other = *this;
  other.placement_.dtype = dtype;
  return other;
}

Parameters Parameters::streamed() const {
  Parameters other = *this;
  other.is_streamed_ = true;
  return other;
}

Weight Parameters::weight(std::string_view name, const Shape& shape) const {
  Weight taken = source_->take(prefix_ + std::string(name), shape);
  return is_streamed_ ? taken.staying_resident() : taken;
}

Tensor Parameters::prepare(const Weight& weight, WeightUse use) const {
  if (weight.is_plain()) return device().prepare(weight, use, dtype());
  const Tensor values = load(weight, device(), use == WeightUse::precise ? DType::f32 : dtype());
  return use == WeightUse::convolution ? contiguous(values.permute({0, 2, 3, 4, 1})) : values;
}

}  // namespace upslope::nn
