#pragma once

#include <deque>

#include "upslope/train/int8_weights.h"
#include "upslope/train/learned_weights.h"
#include "upslope/train/residency.h"
#include "upslope/train/taken_weights.h"

namespace upslope::train {

/// A model's transformers on a device, with the tensors that training changes.
class TrainedTransformers {
 public:
  /// Checks the weights and chooses the learned ones, but loads nothing yet. The model and the config must outlive
  /// this. `continued` is empty, or has a LoRA for each transformer.
  TrainedTransformers(const Model& model, Placement placement, const TrainingConfig& config,
                      std::span<const ContinuedLora> continued, Residency residency);

  /// Returns the learned weights, in the order in which their gradients become final. It may be called once.
  std::vector<LearnedWeight> take_learned();
  /// Returns the shapes of all of a transformer's stored weights.
  const std::map<std::string, Shape>& weight_shapes(size_t index) const { return parts_[index].stored.shapes(); }

  size_t size() const { return parts_.size(); }
  /// Loads all the transformers, unless they are loaded.
  void load();
  /// Frees the frozen weights' device memory. The learned ones stay.
  void unload();
  const TransformerModel& operator[](size_t index) const { return *loaded_.at(index); }

 private:
  struct Part {
    TakenWeights stored;
    Int8Weights in_int8;
    WeightChooser chooser;
  };

  const Model* model_;
  Placement placement_;
  bool is_in_int8_;
  Residency residency_;
  std::deque<Part> parts_;
  std::optional<nn::BlockOffloader> offloader_;
  std::vector<std::unique_ptr<TransformerModel>> loaded_;
};

}  // namespace upslope::train
