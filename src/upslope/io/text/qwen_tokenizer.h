#pragma once

// Qwen's byte-level BPE. As in transformers' Qwen2Tokenizer, the files give the vocabulary and the added tokens, and
// the normaliser and pre-tokenizer are fixed. No BOS or EOS token is added.

#include <filesystem>
#include <map>

#include "upslope/io/json.h"
#include "upslope/io/text/byte_pair_encoding.h"

namespace upslope {

struct QwenPieces {
  BytePairEncoding::Ids ids;  // The added tokens are among these.
  BytePairEncoding::Merges merges;
  std::map<std::string, bool> added;  // Says for each added token whether it is matched against the normalised text.
  std::string padding = "<|endoftext|>";
};

Tokenizer::Vocabulary qwen_vocabulary(const QwenPieces& pieces);

/// Splits text into the words inside which pieces merge.
std::vector<std::string> qwen_words(std::string_view text);

/// Reads the parsed `pieces` of the folder's vocab.json, and the files beside it.
Tokenizer::Vocabulary read_qwen_vocabulary(const std::filesystem::path& folder, const Json& pieces);
/// Reads the parsed contents of the folder's tokenizer.json, and the configs beside it.
Tokenizer::Vocabulary read_qwen_tokenizer(const std::filesystem::path& folder, const Json& tokenizer);

}  // namespace upslope
