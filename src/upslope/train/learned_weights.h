#pragma once

#include <set>

#include "upslope/nn/learner.h"
#include "upslope/train/recipe.h"

namespace upslope::train {

/// A tensor that training changes.
struct LearnedWeight {
  std::string name;  // diffusers', or for an adapter PEFT's
  Tensor values;     // what the layer computes with
  Weight start;
};

/// Chooses what a recipe trains, as the layers of a network ask: all of their weights, or adapters on some.
class WeightChooser final : public nn::Learner {
 public:
  WeightChooser(const Recipe& recipe, Device& device) : recipe_(&recipe), device_(&device) {}

  Tensor learned(const std::string& name, const Weight& stored, DType dtype) override;
  nn::Adapter adapter(const std::string& name, const Spec& matrix) override;

  /// In the order that they were asked for. An InputError names a target that no layer matched.
  std::vector<LearnedWeight> take();

 private:
  Tensor add(std::string name, Weight start, DType dtype);

  const Recipe* recipe_;
  Device* device_;
  std::vector<LearnedWeight> weights_;
  std::set<std::string> matched_;
};

inline constexpr std::string_view adapter_up_ending = ".lora_B.weight";

}  // namespace upslope::train
