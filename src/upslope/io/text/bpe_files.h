#pragma once

// Reads the files that CLIP's and Qwen's tokenizers have in common. A bad part throws an Error.

#include <filesystem>

#include "upslope/io/json.h"
#include "upslope/io/text/byte_pair_encoding.h"

namespace upslope {

int32_t to_id(const Json& value);
/// Converts a vocab.json, or the "vocab" of a tokenizer.json.
BytePairEncoding::Ids ids_in(const Json& pieces);

/// Splits a merge that is written as two pieces with a space between them.
std::pair<std::string, std::string> split_merge(std::string_view line);
/// Converts the "merges" of a tokenizer.json.
BytePairEncoding::Merges merges_in(const Json& list);
/// Reads the folder's merges.txt.
BytePairEncoding::Merges read_merges(const std::filesystem::path& folder);

/// Returns an empty object for a missing file.
Json read_if_there(const std::filesystem::path& path);

/// Calls `read`, and turns any failure into an InputError that names the folder.
Tokenizer::Vocabulary read_or_refuse(const std::filesystem::path& folder, std::string_view kind,
                                     const std::function<Tokenizer::Vocabulary()>& read);

}  // namespace upslope
