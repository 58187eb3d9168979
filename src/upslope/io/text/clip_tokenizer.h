#pragma once

// `padding` is the text of the padding token. Where it is empty, the configs in the tokenizer's folder tell.

#include <filesystem>

#include "upslope/io/json.h"
#include "upslope/io/text/tokenizer.h"

namespace upslope {

/// From a vocab.json, and the merges.txt beside it.
Tokenizer::Vocabulary read_clip_vocabulary(const std::filesystem::path& file, const std::string& padding);
/// From what the folder's tokenizer.json holds.
Tokenizer::Vocabulary read_clip_tokenizer(const std::filesystem::path& folder, const Json& tokenizer,
                                          const std::string& padding);

}  // namespace upslope
