#pragma once

#include <filesystem>

#include "upslope/io/descriptor.h"
#include "upslope/train/trainer.h"

namespace upslope::train {

inline constexpr const char* log_file_name = "log.jsonl";

/// A run's steps, in log.jsonl and in a file of events that TensorBoard reads.
class RunLog {
 public:
  /// Keeps the first `steps` steps of the folder's log. At 0 steps, it sets an existing log aside. Throws an InputError
  /// if either file holds anything that a RunLog does not write.
  RunLog(const std::filesystem::path& folder, int64_t steps, Listener& listener);

  void add(const StepReport& report, double seconds);
  /// Syncs log.jsonl to the disk.
  void flush() const;

 private:
  std::filesystem::path folder_;
  Descriptor lines_;
  Descriptor events_;
};

}  // namespace upslope::train
