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

/// A T5, umT5 or CLIP tokenizer, as Hugging Face runs it.
class Tokenizer {
 public:
  /// Text such as "</s>" that is one token wherever it stands.
  struct AddedToken {
    std::string text;
    int32_t id;
  };

  /// What each file format supplies.
  struct Vocabulary {
    std::function<void(std::string_view text, Tokens& tokens)> append;  // for text between added tokens
    std::vector<AddedToken> added;
    int32_t end_of_text;
    std::optional<int32_t> start_of_text{};
    int32_t padding = 0;
    int64_t size = 0;
  };

  /// Reads tokenizer.json from a folder, or else spiece.model, or else vocab.json and merges.txt. `path` may also be
  /// such a .json or .model file, or an encoder's weights with the tokenizer inside. `clip_padding` is the text of the
  /// token that a CLIP tokenizer pads with, whatever its config says.
  explicit Tokenizer(const std::filesystem::path& path, const std::string& clip_padding = "");
  explicit Tokenizer(Vocabulary vocabulary) : vocabulary_(std::move(vocabulary)) {}

  /// The tokens of UTF-8 text, between the start token, if there is one, and the end token. Past `most`, the text's
  /// last ones are left out.
  Tokens encode(std::string_view text, int64_t most = INT64_MAX) const;
  /// What a text is filled up with.
  int32_t padding() const { return vocabulary_.padding; }

  bool is_clips() const { return vocabulary_.start_of_text.has_value(); }
  int64_t size() const { return vocabulary_.size; }

  const std::filesystem::path& file() const { return file_; }

 private:
  std::filesystem::path file_;
  Vocabulary vocabulary_;
};

/// Appends the added tokens in `text`, the longest where several fit, and the tokens of what lies between them.
void append_tokens(const Tokenizer::Vocabulary& vocabulary, std::string_view text, Tokens& tokens);

/// The files in a tokenizer's folder that it may be read from, whether they are there or not.
std::vector<std::filesystem::path> tokenizer_files(const std::filesystem::path& folder);

/// From a tokenizer.json, or CLIP's vocab.json.
Tokenizer::Vocabulary read_tokenizer_json(const std::filesystem::path& path, const std::string& clip_padding);

}  // namespace upslope
