#pragma once

#include "upslope/core/error.h"
#include "upslope/io/text/tokenizer.h"
#include "upslope/options/listener.h"

namespace upslope {

/// Tokenizes a prompt for T5 or CLIP, and truncates it to `most` tokens with a warning that names `limit`. Throws an
/// InputError if a token is outside the encoder's `vocabulary`.
inline Tokens prompt_tokens(const Tokenizer& tokenizer, std::string_view text, int64_t most, std::string_view limit,
                            int64_t vocabulary, Listener& listener) {
  require_input(
      tokenizer.kind() != "Qwen",
      "{} is a byte-level tokenizer, but the text encoder is a T5 or a CLIP. Download it again, or use the model's own",
      tokenizer.file().string());
  Tokens tokens = tokenizer.encode(text);
  if (std::ssize(tokens) > most) {
    listener.warn(fmt::format("the prompt \"{:.30}...\" has {} tokens, and is cut to {}", text, tokens.size(), limit));
    tokens = tokenizer.encode(text, most);
  }
  tokens.push_back(tokenizer.padding());
  for (const int32_t token : tokens) {
    require_input(token >= 0 && token < vocabulary,
                  "{} gives token {}, but the text encoder has only {}. Use the tokenizer and the encoder of one model",
                  tokenizer.file().string(), token, vocabulary);
  }
  tokens.pop_back();
  return tokens;
}

}  // namespace upslope
