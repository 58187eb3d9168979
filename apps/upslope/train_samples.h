#pragma once

#include "command.h"
#include "console.h"
#include "ranks.h"
#include "upslope/train/trainer.h"

namespace upslope::cli {

/// The flags that begin with --validation_ and describe the samples.
Flags sample_flags();

/// Generates a run's samples from its saved result, as `upslope generate` would.
class ValidationSamples {
 public:
  /// Throws an InputError if the model cannot make the samples that the flags ask for.
  ValidationSamples(const Arguments& arguments, train::Trainer& trainer, Console& console);

  void generate(int64_t step, std::span<const std::filesystem::path> results, const Ranks& ranks, const Mesh& mesh,
                Console& console) const;

 private:
  Arguments::Values model_flags_at(int64_t step, std::span<const std::filesystem::path> results) const;

  const Arguments* arguments_;
  train::Trainer* trainer_;
  std::vector<Arguments::Values> jobs_;  // Prompts share one job, unless each has a picture.
};

}  // namespace upslope::cli
