#pragma once

#include <filesystem>
#include <set>

#include "upslope/train/earlier_files.h"
#include "upslope/train/identity.h"
#include "upslope/train/report_page.h"
#include "upslope/train/run_log.h"
#include "upslope/train/saving.h"

namespace upslope::train {

/// A training run and its output folder, which holds its checkpoint, its log and its results. All ranks make the same
/// calls.
class Run {
 public:
  struct Plan {
    int64_t checkpointing_steps;
    int64_t validation_steps = 0;              // 0 turns the samples off.
    std::optional<int64_t> most_kept_steps{};  // Only the LoRAs of this many of the latest steps are kept.
    PageHeading heading{};
    std::vector<ModelRequest::Lora> loras{};
    std::vector<RunInput> inputs{};
  };

  struct Hooks {
    std::function<bool()> wants_stop;
    std::function<void(const StepReport&)> on_step;
    /// Called before the first step, at the intervals and at the end, once any result is saved.
    std::function<void(int64_t step)> validate;
  };

  /// Resumes from the folder's checkpoint, if there is one. Throws an InputError if another run is using the folder,
  /// the checkpoint is another run's, or this run would overwrite a file that it did not write.
  Run(Trainer& trainer, std::filesystem::path folder, Plan plan, Listener& listener);

  /// Trains until max_train_steps. Returns false if it was stopped earlier, after it saved a checkpoint.
  bool go(const Hooks& hooks);

  static std::filesystem::path checkpoint_in(const std::filesystem::path& folder) {
    return folder / "checkpoint.safetensors";
  }
  std::filesystem::path checkpoint() const { return checkpoint_in(folder_); }
  /// Returns each transformer's LoRA, or the transformer's folder.
  std::vector<std::filesystem::path> results() const;
  const Identity& identity() const { return identity_; }

 private:
  bool has_lora() const { return trainer_->config().lora_rank > 0; }
  bool is_due(int64_t step, int64_t interval) const;
  bool saves_at(int64_t step) const;
  std::vector<ResultFile> files_of(std::optional<int64_t> step) const { return result_files(*trainer_, folder_, step); }
  /// Returns the steps whose numbers end the name of a file in the folder.
  std::set<int64_t> steps_in_folder() const;
  void require_ranks_agree(bool resumes) const;
  void prepare_folder(bool resumes, Listener& listener);
  void save_missing_results();
  void remove_oldest_loras() const;
  void save();
  void write_page() const;

  Trainer* trainer_;
  std::filesystem::path folder_;
  Plan plan_;
  Identity identity_;
  Descriptor lock_;
  std::optional<RunLog> log_;  // Only the first rank has a log.
};

}  // namespace upslope::train
