#pragma once

#include <filesystem>

#include "upslope/io/json.h"
#include "upslope/io/text/tokenizer.h"

namespace upslope {

/// From the folder's vocab.json and merges.txt.
Tokenizer::Vocabulary read_clip_vocabulary(const std::filesystem::path& folder);
/// From what its tokenizer.json holds.
Tokenizer::Vocabulary read_clip_vocabulary(const std::filesystem::path& folder, const Json& tokenizer);

}  // namespace upslope
