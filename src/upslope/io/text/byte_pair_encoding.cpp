#include "upslope/io/text/byte_pair_encoding.h"

#include <queue>

#include "upslope/core/error.h"
#include "upslope/io/text/unicode.h"

namespace upslope {
namespace {

constexpr int32_t no_token = -1;

uint64_t pair_key(int32_t left, int32_t right) {
  return (uint64_t{static_cast<uint32_t>(left)} << 32) | static_cast<uint32_t>(right);
}

}  // namespace

BytePairEncoding::BytePairEncoding(const Ids& ids, const Merges& merges, const std::string& end_of_word,
                                   std::optional<int32_t> unknown) {
  const auto id_or = [&](const std::string& piece, int32_t otherwise) {
    const auto found = ids.find(piece);
    return found == ids.end() ? otherwise : found->second;
  };
  char32_t stand_in = 0x100;
  for (char32_t byte = 0; byte < 0x100; ++byte) {
    const bool printable = (byte > ' ' && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
    const std::string piece = to_utf8(printable ? byte : stand_in++);
    inner_bytes_.push_back(id_or(piece, unknown.value_or(no_token)));
    last_bytes_.push_back(id_or(piece + end_of_word, unknown.value_or(no_token)));
  }
  merges_.reserve(merges.size());
  for (size_t rank = 0; rank < merges.size(); ++rank) {
    const auto id = [&](const std::string& piece) {
      const int32_t found = id_or(piece, no_token);
      require<Error>(found >= 0, "merge {} needs {:.80?}, which is not in the vocabulary", rank + 1, piece);
      return found;
    };
    const auto& [left, right] = merges[rank];
    merges_[pair_key(id(left), id(right))] = {.rank = rank, .id = id(left + right)};
  }
}

// The merges are kept in a heap and the symbols in a linked list, so that a long word takes n log n steps.
void BytePairEncoding::append(std::string_view word, Tokens& tokens) const {
  struct Symbol {
    int32_t id;
    size_t previous;  // past the end if there is none
    size_t next;
  };
  std::vector<Symbol> symbols;
  for (size_t at = 0; at < word.size(); ++at) {
    const Tokens& bytes = at + 1 == word.size() ? last_bytes_ : inner_bytes_;
    const int32_t id = bytes[static_cast<unsigned char>(word[at])];
    if (id != no_token) symbols.push_back({.id = id, .previous = symbols.size() - 1, .next = symbols.size() + 1});
  }

  const auto merge_at = [&](size_t at) -> const Merge* {
    if (at >= symbols.size() || symbols[at].next >= symbols.size()) return nullptr;
    const auto found = merges_.find(pair_key(symbols[at].id, symbols[symbols[at].next].id));
    return found == merges_.end() ? nullptr : &found->second;
  };
  using RankAndPlace = std::pair<size_t, size_t>;
  std::priority_queue<RankAndPlace, std::vector<RankAndPlace>, std::greater<>> offers;
  const auto offer = [&](size_t at) {
    if (const Merge* merge = merge_at(at)) offers.emplace(merge->rank, at);
  };
  for (size_t at = 0; at < symbols.size(); ++at) offer(at);

  while (!offers.empty()) {
    const auto [rank, at] = offers.top();
    offers.pop();
    const Merge* merge = merge_at(at);
    // One of the two symbols has been merged since this pair was queued.
    if (merge == nullptr || merge->rank != rank) continue;
    Symbol& left = symbols[at];
    Symbol& right = symbols[left.next];
    left.id = merge->id;
    left.next = right.next;
    right.id = no_token;
    if (left.next < symbols.size()) symbols[left.next].previous = at;
    offer(left.previous);
    offer(at);
  }
  for (size_t at = 0; at < symbols.size(); at = symbols[at].next) tokens.push_back(symbols[at].id);
}

}  // namespace upslope
