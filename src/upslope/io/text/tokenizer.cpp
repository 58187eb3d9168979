#include "upslope/io/text/tokenizer.h"

#include <algorithm>
#include <utility>

#include "upslope/core/error.h"
#include "upslope/io/mapped_file.h"
#include "upslope/io/text/clip_tokenizer.h"

namespace upslope {

Tokenizer::Tokenizer(const std::filesystem::path& folder) {
  const auto has = [&](const char* name) { return is_named(file_ = folder / name); };
  if (has("tokenizer.json")) {
    vocabulary_ = read_tokenizer_json(file_);
  } else if (has("spiece.model")) {
    vocabulary_ = read_sentencepiece_model(file_);
  } else if (has("vocab.json")) {
    vocabulary_ = read_clip_vocabulary(folder);
  } else {
    throw InputError("{} has neither tokenizer.json nor spiece.model nor vocab.json. Download the model's tokenizer",
                     folder.string());
  }
}

Tokens Tokenizer::encode(std::string_view text, int64_t most) const {
  Tokens tokens;
  if (vocabulary_.start_of_text) tokens.push_back(*vocabulary_.start_of_text);
  try {
    append_tokens(vocabulary_, text, tokens);
  } catch (const Error& error) {  // a damaged rule shows only when some text meets it
    throw InputError("{} cannot split the prompt: {}. Download it again", file_.string(), error.what());
  }
  tokens.resize(static_cast<size_t>(std::min<int64_t>(std::ssize(tokens), most - 1)));
  tokens.push_back(vocabulary_.end_of_text);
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
