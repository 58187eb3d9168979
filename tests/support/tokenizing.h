#pragma once

// The property tests and the fuzzer check that a tokenizer's reader either throws InputError or gives tokens.

#include <filesystem>
#include <fstream>

#include "upslope/core/error.h"
#include "upslope/io/text/tokenizer.h"

namespace upslope::test {

/// `bytes` are a tokenizer.json, a spiece.model, or a vocab.json and a merges.txt with a zero between them. They are
/// written to `folder`. False where they are refused.
inline bool tokenizes(std::string_view bytes, const std::filesystem::path& folder) {
  for (const char* name : {"tokenizer.json", "spiece.model", "vocab.json"}) std::filesystem::remove(folder / name);
  const auto write = [&](const char* name, std::string_view text) { std::ofstream(folder / name) << text; };
  const size_t zero = bytes.find('\0');
  if (!bytes.starts_with('{')) {
    write("spiece.model", bytes);
  } else if (zero == std::string_view::npos) {
    write("tokenizer.json", bytes);
  } else {
    write("vocab.json", bytes.substr(0, zero));
    write("merges.txt", bytes.substr(zero + 1));
  }
  try {
    const Tokenizer tokenizer(folder);
    for (const char* text :
         {"", "A red  ball</s> in the snow's 12", " e\u0301 \ufb01 \u4e2d\U0001f600<|endoftext|>\t"}) {
      const Tokens tokens = tokenizer.encode(text, 16);
      // Only a tokenizer that adds no EOS token may give none.
      const bool may_be_empty = tokenizer.kind() == "Qwen";
      require((may_be_empty || !tokens.empty()) && tokens.size() <= 16, "there are {} tokens", tokens.size());
    }
    return true;
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace upslope::test
