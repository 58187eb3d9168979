#pragma once

#include <map>
#include <optional>
#include <set>

#include "upslope/nn/trainable_weight_provider.h"
#include "upslope/train/continued_lora.h"
#include "upslope/train/training_config.h"

namespace upslope::train {

/// A tensor that training changes.
struct LearnedWeight {
  std::string name;  // The name is diffusers', or PEFT's for an adapter.
  Tensor values;     // The layer computes with this tensor.
  Weight start;
  size_t transformer = 0;

  /// Returns the name with a prefix for any transformer but the first.
  std::string unique_name() const { return unique_name(name, transformer); }
  static std::string unique_name(const std::string& name, size_t transformer) {
    return transformer == 0 ? name : fmt::format("transformer_{}.{}", transformer + 1, name);
  }
};

/// Chooses the trainable weights as a transformer's layers are loaded: all of their weights, or LoRA adapters on some.
class WeightChooser final : public nn::TrainableWeightProvider {
 public:
  /// The tensors are made on `device`, whichever one the layers are loaded on.
  WeightChooser(const TrainingConfig& config, Device& device, size_t transformer,
                std::optional<ContinuedLora> continued)
      : config_(&config), device_(&device), transformer_(transformer), continued_(std::move(continued)) {}

  Tensor trainable_weight(const std::string& name, const Weight& stored, DType dtype) override;
  nn::Adapter adapter(const std::string& name, const Spec& matrix) override;

  /// Throws an InputError if the continued LoRA changes one of these weights that has no adapter.
  void require_all_continued(const std::map<std::string, Shape>& weights) const;

  /// Returns the weights in the order that the layers asked for them. Throws an InputError if a target module matched
  /// no layer.
  std::vector<LearnedWeight> take();

 private:
  Tensor add(const std::string& name, Weight start, DType dtype);
  nn::Adapter new_adapter(const std::string& name, const Spec& matrix);
  /// Both functions return the up factor (lora_B), and then the down factor (lora_A).
  std::pair<Weight, Weight> fresh_factors(const std::string& name, const Shape& matrix) const;
  std::pair<Weight, Weight> continued_factors(const std::filesystem::path& file, const std::string& name,
                                              const Weight& adapted, float scale) const;

  const TrainingConfig* config_;
  Device* device_;
  size_t transformer_;
  std::optional<ContinuedLora> continued_;
  std::map<std::string, Tensor> tensors_;
  std::map<std::string, nn::Adapter> adapters_;  // A frozen layer has an absent one.
  std::set<std::string> continued_weights_;
  std::vector<LearnedWeight> weights_;
  std::set<std::string> matched_;
};

inline constexpr std::string_view adapter_up_ending = ".lora_B.weight";

}  // namespace upslope::train
