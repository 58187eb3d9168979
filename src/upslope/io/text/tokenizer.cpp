#include "upslope/io/text/tokenizer.h"

#include <algorithm>

#include "upslope/core/error.h"
#include "upslope/io/mapped_file.h"
#include "upslope/io/text/regex.h"

namespace upslope {

Tokenizer::Tokenizer(const std::filesystem::path& folder) {
  const auto has = [&](const char* name) { return is_named(file_ = folder / name); };
  if (has("tokenizer.json")) {
    vocabulary_ = read_tokenizer_json(file_);
  } else if (has("spiece.model")) {
    vocabulary_ = read_sentencepiece_model(file_);
  } else {
    throw InputError("{} has neither tokenizer.json nor spiece.model. Download the model's tokenizer", folder.string());
  }
  std::erase_if(vocabulary_.added, [](const AddedToken& token) { return token.text.empty(); });
  std::ranges::sort(vocabulary_.added, std::greater<>(), [](const AddedToken& token) { return token.text.size(); });
}

Tokens Tokenizer::encode(std::string_view text, int64_t most) const {
  static const Regex leading_space(R"(^\s+)");
  static const Regex trailing_space(R"((?<!\s)\s+$)");
  Tokens tokens;
  if (vocabulary_.start_of_text) tokens.push_back(*vocabulary_.start_of_text);
  size_t start = 0;
  bool strip_start = false;
  const auto append_until = [&](size_t end, bool strip_end) {
    std::string plain(text.substr(start, end - start));
    if (strip_start) plain = leading_space.replace(plain, "");
    if (strip_end) plain = trailing_space.replace(plain, "");
    vocabulary_.append(plain, tokens);
  };

  for (size_t at = 0; at < text.size();) {
    const auto added = std::ranges::find_if(
        vocabulary_.added, [&](const AddedToken& token) { return text.substr(at).starts_with(token.text); });
    if (added == vocabulary_.added.end()) {
      ++at;
      continue;
    }
    append_until(at, added->takes_space_before);
    tokens.push_back(added->id);
    start = at += added->text.size();
    strip_start = added->takes_space_after;
  }
  append_until(text.size(), false);

  tokens.resize(static_cast<size_t>(std::min<int64_t>(std::ssize(tokens), most - 1)));
  tokens.push_back(vocabulary_.end_of_text);
  return tokens;
}

}  // namespace upslope
