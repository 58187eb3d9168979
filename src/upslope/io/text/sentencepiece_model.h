#pragma once

#include <filesystem>

#include "upslope/io/text/character_map.h"
#include "upslope/io/text/tokenizer.h"

namespace upslope {

/// What T5 uses of a SentencePiece model.
struct SentencePieceModel {
  std::vector<std::pair<std::string, double>> pieces;  // with their scores
  std::vector<int32_t> controls;                       // the ids of those that are one token wherever they stand
  int32_t unknown = 0;
  int32_t end_of_text = 0;
  bool has_bytes = false;
  std::optional<CharacterMap> rules;

  /// From the bytes of a spiece.model.
  static SentencePieceModel parse(std::string_view bytes, const std::string& origin);

  /// With this many of <extra_id_N>.
  Tokenizer::Vocabulary vocabulary(int sentinels = usual_sentinels) const;

  static constexpr int usual_sentinels = 100;
};

Tokenizer::Vocabulary read_sentencepiece_model(const std::filesystem::path& path);

}  // namespace upslope
