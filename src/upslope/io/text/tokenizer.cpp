#include "upslope/io/text/tokenizer.h"

#include <algorithm>
#include <utility>

#include "upslope/core/error.h"
#include "upslope/io/mapped_file.h"
#include "upslope/io/text/embedded_tokenizer.h"
#include "upslope/io/text/sentencepiece_model.h"

namespace upslope {
namespace {

std::filesystem::path tokenizer_file_at(const std::filesystem::path& path) {
  std::error_code unreadable;
  if (std::filesystem::is_regular_file(path, unreadable)) {
    return path.filename() == "merges.txt" ? path.parent_path() / "vocab.json" : path;
  }
  for (const char* name : {"tokenizer.json", "spiece.model", "vocab.json"}) {
    if (lexists(path / name)) return path / name;
  }
  throw InputError("{} has neither tokenizer.json nor spiece.model nor vocab.json. Download the model's tokenizer",
                   path.string());
}

}  // namespace

Tokenizer::Tokenizer(const std::filesystem::path& path, const std::string& clip_padding)
    : file_(tokenizer_file_at(path)) {
  if (file_.extension() == ".json") {
    vocabulary_ = read_tokenizer_json(file_, clip_padding);
  } else if (file_.extension() == ".model") {
    vocabulary_ = read_sentencepiece_model(file_);
  } else {
    vocabulary_ = read_embedded_tokenizer(file_);
  }
}

std::vector<std::filesystem::path> tokenizer_files(const std::filesystem::path& folder) {
  return {folder / "tokenizer.json",   folder / "spiece.model",          folder / "vocab.json",
          folder / "merges.txt",       folder / "tokenizer_config.json", folder / "special_tokens_map.json",
          folder / "added_tokens.json"};
}

std::string_view Tokenizer::kind() const {
  if (!vocabulary_.eos_token_id) return "Qwen";
  return vocabulary_.bos_token_id ? "CLIP" : "T5";
}

Tokens Tokenizer::encode(std::string_view text, int64_t max_length) const {
  Tokens tokens;
  if (vocabulary_.bos_token_id) tokens.push_back(*vocabulary_.bos_token_id);
  try {
    append_tokens(vocabulary_, text, tokens);
    // A damaged normaliser rule only fails when some text matches it.
  } catch (const Error& error) {
    throw InputError("{} cannot split the prompt: {}. Download it again", file_.string(), error.what());
  }
  const int64_t room = max_length - (vocabulary_.eos_token_id ? 1 : 0);
  tokens.resize(static_cast<size_t>(std::min<int64_t>(std::ssize(tokens), room)));
  if (vocabulary_.eos_token_id) tokens.push_back(*vocabulary_.eos_token_id);
  return tokens;
}

void append_tokens(const Tokenizer::Vocabulary& vocabulary, std::string_view text, Tokens& tokens) {
  for (size_t at = 0; at < text.size();) {
    size_t length = 0;
    int32_t id = 0;
    for (const Tokenizer::AddedToken& token : vocabulary.added) {
      if (token.text.size() <= length || !text.substr(at).starts_with(token.text)) continue;
      length = token.text.size();
      id = token.id;
    }
    if (length == 0) {
      ++at;
      continue;
    }
    vocabulary.append(text.substr(0, at), tokens);
    tokens.push_back(id);
    text.remove_prefix(std::exchange(at, 0) + length);
  }
  vocabulary.append(text, tokens);
}

}  // namespace upslope
