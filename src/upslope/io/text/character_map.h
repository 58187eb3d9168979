#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace upslope {

/// SentencePiece's compiled normalisation rules, applied as Hugging Face's "Precompiled" normaliser applies them.
class CharacterMap {
 public:
  explicit CharacterMap(std::string_view bytes);
  static CharacterMap from_base64(std::string_view text);

  std::string apply(std::string_view text) const;

 private:
  /// What the shortest rule that starts `text` gives.
  std::optional<std::string_view> rule_for(std::string_view text) const;

  std::vector<uint32_t> trie_;  // a double array, whose values are offsets into replacements_
  std::string replacements_;    // each ends in a NUL
};

}  // namespace upslope
