#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <string>

#include "upslope/io/media/clip_reader.h"

namespace upslope::train {

/// Remembers the extents of a folder's clips from run to run, since measuring one decodes all of it.
class MeasuredClips {
 public:
  /// Starts from what `file` holds. One that is missing or damaged holds nothing. With an empty path, nothing is saved.
  explicit MeasuredClips(std::filesystem::path file);

  /// Returns what measure_clip() does for the clip, whose contents have this fingerprint.
  ClipExtent extent_of(const std::filesystem::path& clip, const std::string& fingerprint, int64_t fps);
  /// Writes the extents that were asked for, and so forgets those of clips that are gone.
  void save() const;

 private:
  using Extents = std::map<std::string, std::array<int64_t, 3>>;

  std::filesystem::path file_;
  Extents earlier_;
  Extents used_;
};

}  // namespace upslope::train
