#pragma once

#include "upslope/parallel/mesh.h"
#include "upslope/train/flow_matching.h"
#include "upslope/train/sharded_adam.h"
#include "upslope/train/trained_transformers.h"

namespace upslope::train {

/// How far a run has come. With the optimiser's state, it is all that the next step depends on.
struct Position {
  int64_t steps = 0;
  int64_t examples = 0;
};

struct StepReport {
  int64_t step;  // Steps count from 1.
  double loss;
  double grad_norm;  // The norm is measured before clipping.
  double learning_rate;
  bool should_stop;  // At least one rank has asked to stop.
  std::optional<double> validation_loss{};
};

/// A model on a device, and the steps that train it. All ranks make the same calls. The mesh's replicas take a step's
/// clips in turn, and its Ulysses ranks share each clip's tokens. If the model has two transformers, each takes every
/// clip, and the loss is the mean of theirs.
class Trainer {
 public:
  /// The model, the clips and the mesh must outlive this. LoRAs that are `continued` are not applied to that model.
  Trainer(const Model& model, Placement placement, TrainingConfig config, Clips& clips, const Mesh& mesh,
          std::span<const ContinuedLora> continued = {}, Residency residency = {});

  /// Takes one optimiser step. If the loss or the gradient is not finite, it throws and changes nothing. `wants_stop`
  /// is polled late in the step.
  StepReport step(const std::function<bool()>& wants_stop = nullptr);
  /// Returns the mean loss on the held-out clips, if there are any.
  std::optional<double> validation_loss();

  const Model& model() const { return *model_; }
  const TrainingConfig& config() const { return config_; }
  const Clips& clips() const { return *clips_; }
  int64_t held_out_clips() const { return loader_.held_out_clips(); }
  Device& device() const { return *device_; }
  DType dtype() const { return dtype_; }
  bool continues_lora() const { return continues_lora_; }
  TrainedTransformers& transformers() { return transformers_; }
  const TrainedTransformers& transformers() const { return transformers_; }
  Communicator& world() const { return mesh_->world(); }
  ShardedAdam& optimiser() { return optimiser_; }
  const Position& position() const { return position_; }
  void resume_at(const Position& position) { position_ = position; }

 private:
  Tensor add_gradients();
  std::vector<float> summed_over_ranks(const Tensor& own) const;

  const Model* model_;
  Device* device_;
  DType dtype_;
  bool continues_lora_;
  TrainingConfig config_;
  const Clips* clips_;
  const Mesh* mesh_;
  DataLoader loader_;
  TrainedTransformers transformers_;
  FlowMatching objective_;
  ShardedAdam optimiser_;
  Position position_;
};

}  // namespace upslope::train
