#include "upslope/nn/parameters.h"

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

}  // namespace upslope::nn
