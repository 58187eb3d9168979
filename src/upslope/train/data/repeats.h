#pragma once

#include <map>
#include <span>
#include <string>

#include "upslope/train/data/caption_tables.h"

namespace upslope::train {

/// How often the clips in some folders are used in an epoch. The folders' names are relative to the dataset's.
using Repeats = std::map<std::string, int64_t>;

inline constexpr const char* repeats_key = "upslope_repeats";
inline constexpr int64_t most_repeats = 1000;

/// Returns the count of the innermost listed folder that holds the file, or 1.
int64_t repeats_of(const std::filesystem::path& file, const Repeats& repeats);

/// Finds the folders that are named as kohya's are, such as `10_dog`. A year or a leading zero is no count.
Repeats repeats_in_names(std::span<const Captioned> clips);

/// Parses words such as `close-ups=3`. Throws an InputError for a folder that holds none of the clips.
Repeats parse_repeats(std::span<const std::string> words, std::span<const Captioned> clips);

/// Converts to the text that a dataset's metadata holds, and back. An empty text has no repeats.
std::string repeats_as_text(const Repeats& repeats);
Repeats repeats_from_text(const std::string& text, const std::string& origin);

}  // namespace upslope::train
