#pragma once

// `padding` is the text of the pad token. If it is empty, the configs in the tokenizer's folder give it.

#include <filesystem>

#include "upslope/io/json.h"
#include "upslope/io/text/tokenizer.h"

namespace upslope {

/// Reads the parsed `pieces` of a vocab.json, and the merges.txt beside it.
Tokenizer::Vocabulary read_clip_vocabulary(const std::filesystem::path& file, const Json& pieces,
                                           const std::string& padding);
/// Reads the parsed contents of the folder's tokenizer.json.
Tokenizer::Vocabulary read_clip_tokenizer(const std::filesystem::path& folder, const Json& tokenizer,
                                          const std::string& padding);

}  // namespace upslope
