#pragma once

#include <set>

#include "upslope/nn/factor_cache.h"
#include "upslope/nn/linear.h"

namespace upslope::nn {

/// Changes the LoRAs of a model that is loaded. The model is built from swappable Parameters, and its layers register
/// here. A swap builds each layer again that the old or the new LoRAs touch, with the code that first built it, and
/// writes the result over the layer's tensors. Nothing is ever subtracted, so the bits are those of a fresh load.
class LoraSwapper {
 public:
  explicit LoraSwapper(WeightSource& source) : source_(&source) {}
  LoraSwapper(const LoraSwapper&) = delete;
  LoraSwapper& operator=(const LoraSwapper&) = delete;
  ~LoraSwapper() = default;

  /// Says that the model is built.
  void finish_loading() { is_loading_ = false; }

  /// Changes to `source`, which must be the same stored weights with other LoRAs. It refuses if they touch a weight
  /// that the model keeps only something derived from. If it throws, the model may not be used any more.
  Swap swap_to(WeightSource& source);

  /// Limits the device memory for pristine copies of the touched matrices, and for LoRAs' factors. Swaps fill it, and
  /// upload again what does not fit.
  void limit_copies(size_t bytes);
  size_t bytes_of_copies() const { return pristine_bytes_ + factors_.bytes(); }

  // Layers call the rest as they are built.

  /// Returns a weight with the current LoRAs, which offloaded blocks therefore always have.
  Weight take(const std::string& name, const Shape& shape);
  void add(std::span<const Parameters> layers, const LinearShape& shape, const Linear& linear);
  /// Registers the result of Parameters::precise(). A model may keep it or views of it, or else keep only values that
  /// it derives from it, but not both.
  void add(const Parameters& parameters, std::string_view name, const Tensor& values);
  Matrix matrix(const Weight& weight, Placement placement);

 private:
  struct LinearLayer {
    std::vector<Parameters> parameters;
    LinearShape shape;
    Linear linear;  // This shares its tensors with the model's own.
    std::vector<std::string> weights{};
    std::vector<std::string> biases{};
    std::optional<Matrix> pristine{};
  };

  struct PreciseWeight {
    Parameters parameters;
    std::string name;
    Tensor values;
  };

  /// The layer that is being built again, and what the old and the new LoRAs do to its matrix.
  struct Rebuilding {
    LinearLayer* layer;
    LoraChange before;
    LoraChange after;
  };

  /// Returns `name`, which no longer counts as unregistered.
  std::string registered(std::string name);
  Matrix pristine_of(const Weight& weight, Placement placement);

  WeightSource* source_;
  bool is_loading_ = true;
  std::vector<LinearLayer> linears_;
  std::vector<PreciseWeight> precise_weights_;
  std::set<std::string> unregistered_;  // The model took these weights for uses of its own.
  Rebuilding rebuilding_{};
  FactorCache factors_;
  size_t pristine_bytes_ = 0;
  size_t pristine_limit_ = 0;
};

}  // namespace upslope::nn
