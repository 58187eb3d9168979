#pragma once

#include <filesystem>

#include "upslope/train/run_log.h"
#include "upslope/train/trainer.h"

namespace upslope::train {

/// A trainer and its folder: the checkpoint that it goes on from, its log and its results. All ranks make the same
/// calls.
class Run {
 public:
  struct Plan {
    int64_t checkpointing_steps;
    int64_t validation_steps;  // 0 for never
    std::function<bool()> wants_stop;
    std::function<void(const StepReport&)> on_step;
    /// Called before the first step, at the intervals and at the end, once any result is saved.
    std::function<void(int64_t step)> validate;
  };

  /// An InputError where another run is using the folder, or its checkpoint is of some other run.
  Run(Trainer& trainer, std::filesystem::path folder, Listener& listener);

  /// Steps to the recipe's end. False where it was stopped before that, with a checkpoint.
  bool go(const Plan& plan);

  std::filesystem::path checkpoint() const { return folder_ / "checkpoint.safetensors"; }
  /// The LoRA's file, or the transformer's folder.
  std::filesystem::path result() const;

 private:
  void claim_folder();
  void save_result();
  void save();

  Trainer* trainer_;
  std::filesystem::path folder_;
  Descriptor lock_;
  std::optional<RunLog> log_;  // on the first rank
};

}  // namespace upslope::train
