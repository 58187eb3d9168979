#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "upslope/models/model.h"
#include "upslope/options/option.h"

namespace upslope::train {

enum class RateSchedule : uint8_t { constant, linear, cosine };
enum class TimestepWeighting : uint8_t { uniform, logit_normal };

/// Activation recomputation: what the backward pass computes again, so that the forward pass need not keep it.
enum class Recompute : uint8_t {
  automatic,  // This means none if the activations are small, and selective otherwise.
  selective,  // This recomputes all of each block except its self-attention.
  full,
  none,
};

/// The form in which the frozen matrices of the blocks are kept. Products are computed in the run's type either way.
enum class BaseQuantization : uint8_t {
  automatic,  // The memory plan chooses.
  none,       // They stay as their file has them, which may be quantised.
  int8,
};

/// What decides a run's result, under the names of its flags. The number of ranks is no part of it.
struct TrainingConfig {
  int64_t lora_rank = 32;  // Rank 0 trains all the weights.
  double lora_alpha = 32;
  /// The list is empty if a LoRA is continued with the layers that it already has.
  std::vector<std::string> lora_target_modules{};
  uint64_t seed = 42;

  int64_t max_train_steps = 1000;
  int64_t train_batch_size = 1;  // The batch size counts the clips of all ranks.
  int64_t gradient_accumulation_steps = 1;
  double learning_rate = 1e-4;
  RateSchedule lr_scheduler = RateSchedule::constant;
  int64_t lr_warmup_steps = 0;
  double weight_decay = 1e-4;
  double max_grad_norm = 1;  // 0 turns clipping off.

  double training_cfg_rate = 0;  // This share of the clips have their prompt dropped.
  TimestepWeighting weighting_scheme = TimestepWeighting::uniform;
  std::optional<double> flow_shift{};  // Without it, each clip has the shift that the model gives its size.
  int64_t num_latent_t = 0;            // Clips are cut to this many latent frames, unless it is 0.
  double validation_split = 0;         // This share of the files is held out.
  Recompute recompute = Recompute::automatic;
  BaseQuantization quantize_base = BaseQuantization::automatic;

  static TrainingConfig defaults_for(const Model& model);

  int64_t clips_in_a_step() const { return train_batch_size * gradient_accumulation_steps; }
  /// The learning rate of the step that follows `done` others, as diffusers' schedules give it.
  double rate_after(int64_t done) const;
};

/// Returns the option table, which has a row for each member of TrainingConfig.
const OptionTable<TrainingConfig>& training_options();

void to_json(Json& json, const TrainingConfig& config);

}  // namespace upslope::train
