#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "upslope/io/media/clip_reader.h"
#include "upslope/train/data/caption_tables.h"

namespace upslope::train {

/// Whether preprocessing used a file, and how it changed the clip.
struct FileReport {
  std::string why_skipped{};  // The reason is empty if the file is used.
  std::vector<ClipChange> changes{};
};

/// The keys are file names relative to the folder.
using FileReports = std::map<std::string, FileReport>;

struct CaptionedClips {
  std::vector<Captioned> clips;  // The clips are sorted by name, relative to the folder.
  FileReports file_reports;      // This covers every file in the folder, and every file that a table names.
};

/// Finds the clips and stills in a folder and below it. Each caption comes from a table in any of those folders, or
/// else from the .txt or .caption file beside the clip. A caption that cannot be read is an InputError.
///
/// A `trigger_word` replaces [trigger] in a caption, or else goes before one that lacks it. It is also the caption of
/// each clip that has none.
CaptionedClips find_clips(const std::filesystem::path& folder, const std::string& trigger_word);

}  // namespace upslope::train
