#include "upslope/train/learned_weights.h"

#include <cmath>

#include "upslope/core/error.h"
#include "upslope/train/draws.h"

namespace upslope::train {

Tensor WeightChooser::add(std::string name, Weight start, DType dtype) {
  Tensor values({start.shape(), dtype}, *device_);
  weights_.push_back({std::move(name), values, std::move(start)});
  return values;
}

Tensor WeightChooser::learned(const std::string& name, const Weight& stored, DType dtype) {
  return recipe_->lora_rank == 0 ? add(name, stored, dtype) : Tensor();
}

nn::Adapter WeightChooser::adapter(const std::string& name, const Spec& matrix) {
  bool is_target = false;
  for (const std::string& target : recipe_->lora_target_modules) {
    if (!("." + name).ends_with("." + target)) continue;
    matched_.insert(target);
    is_target = true;
  }
  if (!is_target) return {};

  // As in PEFT, down starts as a linear layer does, and up at zero.
  const int64_t rank = recipe_->lora_rank;
  const Shape up = matrix.shape.with(1, rank);
  const Shape down = matrix.shape.with(0, rank);
  const uint64_t first = draw_bits(recipe_->seed, Draw::adapter, digest_of(name));
  const double bound = 1 / std::sqrt(static_cast<double>(down[1]));
  std::vector<float> values(static_cast<size_t>(down.count()));
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = static_cast<float>(bound * ((2 * as_fraction(mixed(first + i))) - 1));
  return {.up = add(name + std::string(adapter_up_ending), {up, std::vector<float>(up.count())}, matrix.dtype),
          .down = add(name + ".lora_A.weight", {down, std::move(values)}, matrix.dtype),
          .scale = static_cast<float>(recipe_->lora_alpha / static_cast<double>(rank))};
}

std::vector<LearnedWeight> WeightChooser::take() {
  for (const std::string& target : recipe_->lora_target_modules) {
    require_input(recipe_->lora_rank == 0 || matched_.contains(target),
                  "--lora_target_modules '{}' ends the name of no linear layer. Give names such as to_q, to_k, to_v, "
                  "to_out.0, ffn.net.0.proj and ffn.net.2",
                  target);
  }
  return std::move(weights_);
}

}  // namespace upslope::train
