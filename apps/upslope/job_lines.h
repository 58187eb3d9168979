#pragma once

// A JSONL prompt file has one job on each line, as an object whose keys are flags of `generate`.

#include <filesystem>

#include "flag_names.h"

namespace upslope::cli {

inline constexpr size_t most_batch_results = 4096;

struct JobLine {
  std::string place{};         // Messages name the line in these words, such as "line 3 of jobs.jsonl".
  Arguments::Values values{};  // A flag with no values is one that the line turns off.
  Spellings typed{};

  /// Returns a message about this line, with the flags that the line sets spelled as its keys.
  std::string about(const Message& message) const;
};

/// Whether a prompt file's ending says that it holds JSON. A line of a text file is a prompt even if it is JSON.
bool has_job_lines(const std::filesystem::path& file);

/// Reads JSONL, or one JSON array. The names of input files are made relative to the working folder.
std::vector<JobLine> read_job_lines(const std::filesystem::path& file);

}  // namespace upslope::cli
