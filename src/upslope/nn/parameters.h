#pragma once

#include <string>
#include <string_view>

#include "upslope/core/device.h"
#include "upslope/io/weight_source.h"

namespace upslope::nn {

/// What a layer is built from: a place among a model's weights, and where they are to live.
class Parameters {
 public:
  Parameters(WeightSource& source, Placement placement) : source_(&source), placement_(placement) {}

  /// One level further in: `parameters / "blocks" / 3`.
  Parameters operator/(std::string_view name) const;
  Parameters operator/(int64_t index) const { return *this / std::to_string(index); }
  /// The same place, for a layer that computes in another type.
  Parameters in(DType dtype) const;
  /// The same place, for a layer that is loaded anew for each use.
  Parameters streamed() const;

  Placement placement() const { return placement_; }
  Device& device() const { return *placement_.device; }
  DType dtype() const { return placement_.dtype; }

  bool has(std::string_view name) const { return source_->has(prefix_ + std::string(name)); }
  Weight weight(std::string_view name, const Shape& shape) const;
  /// For any use but a matrix, which nn::Matrix loads.
  Tensor prepare(const Weight& weight, WeightUse use) const;
  /// A norm's weight or a table, in fp32.
  Tensor precise(std::string_view name, const Shape& shape) const {
    return prepare(weight(name, shape), WeightUse::precise);
  }

 private:
  WeightSource* source_;
  Placement placement_;
  std::string prefix_;
  bool is_streamed_ = false;
};

}  // namespace upslope::nn
