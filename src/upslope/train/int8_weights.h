#pragma once

#include <map>

#include "upslope/io/weight_source.h"

namespace upslope::train {

/// Gives the matrices of a transformer's blocks in int8, as a quantised file would. Each is quantised once, and then
/// stays in host memory. Weights that their file has quantised already pass unchanged.
class Int8Weights final : public WeightSource {
 public:
  /// In a dry run, the weights have only their sizes.
  Int8Weights(WeightSource& source, bool is_dry_run) : source_(&source), is_dry_run_(is_dry_run) {}

  bool has(const std::string& name) const override { return source_->has(name); }
  Weight take(const std::string& name, const Shape& shape) override;
  void require_all_taken(std::span<const std::string_view> unneeded) const override {
    source_->require_all_taken(unneeded);
  }
  void require_finite() const override { source_->require_finite(); }

 private:
  WeightSource* source_;
  bool is_dry_run_;
  std::map<std::string, Weight> quantized_;
};

}  // namespace upslope::train
