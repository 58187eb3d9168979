#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "upslope/io/text/tokenizer.h"

namespace upslope {

/// Byte-level byte-pair encoding (BPE). It splits a word into bytes, and merges neighbours in the order of the merges'
/// ranks.
class BytePairEncoding {
 public:
  using Ids = std::unordered_map<std::string, int32_t>;
  using Merges = std::vector<std::pair<std::string, std::string>>;

  /// In the vocabulary, each byte is written as a printable character, and `end_of_word` follows the last one of a
  /// word. A byte that the vocabulary lacks becomes `unknown`, or is left out if there is no such token.
  BytePairEncoding(const Ids& ids, const Merges& merges, const std::string& end_of_word,
                   std::optional<int32_t> unknown);

  void append(std::string_view word, Tokens& tokens) const;

 private:
  struct Merge {
    size_t rank;
    int32_t id;
  };

  Tokens inner_bytes_;
  Tokens last_bytes_;
  std::unordered_map<uint64_t, Merge> merges_;  // The key holds the ids of both pieces.
};

}  // namespace upslope
