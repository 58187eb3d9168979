#pragma once

#include <nlohmann/json_fwd.hpp>

#include <filesystem>

#include "upslope/io/descriptor.h"

namespace upslope::train {

/// A run's steps, in log.jsonl and in a file of events that TensorBoard reads.
class RunLog {
 public:
  /// Keeps the first `steps` steps of what an earlier run left in the folder.
  RunLog(const std::filesystem::path& folder, int64_t steps);

  /// An object of numbers, with `step` and `time` among them.
  void add(const nlohmann::json& entry);
  /// Onto the disk.
  void flush() const;

 private:
  std::filesystem::path folder_;
  Descriptor lines_;
  Descriptor events_;
};

}  // namespace upslope::train
