#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace upslope {

using Tokens = std::vector<int32_t>;

/// A T5, umT5, CLIP or Qwen tokenizer, which gives the same tokens as transformers.
class Tokenizer {
 public:
  /// An added token, such as "</s>", is text that becomes one token wherever it appears.
  struct AddedToken {
    std::string text;
    int32_t id;
  };

  /// The vocabulary and the encoding function, which the reader of each file format supplies.
  struct Vocabulary {
    std::function<void(std::string_view text, Tokens& tokens)> append;  // encodes the text between added tokens
    std::vector<AddedToken> added;
    std::optional<int32_t> eos_token_id{};
    std::optional<int32_t> bos_token_id{};
    int32_t padding = 0;
    int64_t size = 0;
  };

  /// Reads tokenizer.json from a folder, or else spiece.model, or else vocab.json and merges.txt. `path` may also be
  /// such a .json or .model file, or an encoder's weights with an embedded tokenizer. `clip_padding` is the text of a
  /// CLIP tokenizer's pad token, and overrides its config.
  explicit Tokenizer(const std::filesystem::path& path, const std::string& clip_padding = "");
  explicit Tokenizer(Vocabulary vocabulary) : vocabulary_(std::move(vocabulary)) {}

  /// Encodes UTF-8 text, adding the BOS and EOS tokens, if there are any. The text is truncated so that there
  /// are at most `max_length` tokens in all.
  Tokens encode(std::string_view text, int64_t max_length = INT64_MAX) const;
  /// Returns the id of the pad token.
  int32_t padding() const { return vocabulary_.padding; }

  /// Returns "T5", "CLIP" or "Qwen".
  std::string_view kind() const;
  int64_t size() const { return vocabulary_.size; }

  const std::filesystem::path& file() const { return file_; }

 private:
  std::filesystem::path file_;
  Vocabulary vocabulary_;
};

/// Encodes `text` and appends it to `tokens`. Added tokens are matched first, and the longest wins if several match.
void append_tokens(const Tokenizer::Vocabulary& vocabulary, std::string_view text, Tokens& tokens);

/// Lists the files in a folder that a tokenizer may be read from, whether they exist or not.
std::vector<std::filesystem::path> tokenizer_files(const std::filesystem::path& folder);

/// Reads a tokenizer.json, or a vocab.json and the merges.txt beside it.
Tokenizer::Vocabulary read_tokenizer_json(const std::filesystem::path& path, const std::string& clip_padding);

}  // namespace upslope
