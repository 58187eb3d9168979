#include "upslope/ops/layer_scope.h"

#include <utility>

namespace upslope {

Whereabouts& Whereabouts::current() {
  thread_local Whereabouts own;
  return own;
}

LayerScope::LayerScope(std::string_view name, int64_t index) : outer_length_(Whereabouts::current().layer.size()) {
  std::string& layer = Whereabouts::current().layer;
  if (name.empty()) return;
  layer.append(layer.empty() ? "" : ".").append(name);
  if (index >= 0) layer.append(".").append(std::to_string(index));
}

LayerScope::~LayerScope() { Whereabouts::current().layer.resize(outer_length_); }

StepScope::StepScope(int64_t step) : outer_(std::exchange(Whereabouts::current().step, step)) {}

StepScope::~StepScope() { Whereabouts::current().step = outer_; }

BackwardScope::BackwardScope(std::string layer)
    : outer_layer_(std::exchange(Whereabouts::current().layer, std::move(layer))),
      outer_is_backward_(std::exchange(Whereabouts::current().is_backward, true)) {}

BackwardScope::~BackwardScope() {
  Whereabouts::current().layer = std::move(outer_layer_);
  Whereabouts::current().is_backward = outer_is_backward_;
}

}  // namespace upslope
