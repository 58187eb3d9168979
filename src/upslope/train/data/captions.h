#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "upslope/io/media/clip_reader.h"
#include "upslope/train/data/caption_tables.h"

namespace upslope::train {

/// What became of a file.
struct Account {
  std::string why_skipped{};  // empty where it is used
  std::vector<ClipChange> changes{};
};

/// By names relative to the folder.
using Accounts = std::map<std::string, Account>;

struct CaptionedClips {
  std::vector<Captioned> clips;  // in the order of their names, which are relative to the folder
  Accounts accounts;             // of every file in the folder, and every one that a table names
};

/// The clips and stills in a folder and below it. The caption of each comes from a table in any of those folders, or
/// else from the .txt or .caption beside it. One that cannot be read is an InputError.
CaptionedClips find_clips(const std::filesystem::path& folder);

}  // namespace upslope::train
