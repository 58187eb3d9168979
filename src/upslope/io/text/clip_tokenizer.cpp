// As in transformers' CLIPTokenizer, the files give the vocabulary and the special tokens, and the normaliser and
// pre-tokenizer are fixed.

#include "upslope/io/text/clip_tokenizer.h"

#include "upslope/core/error.h"
#include "upslope/io/text/bpe_files.h"
#include "upslope/io/text/regex.h"
#include "upslope/io/text/unicode.h"

namespace upslope {
namespace {

namespace fs = std::filesystem;

std::string normalise(std::string_view text) {
  static const Regex space(R"(\p{White_Space}+)");
  return to_lower(space.replace(nfc(text), " "));
}

std::vector<std::string> words_of(std::string_view normalised) {
  // If a special token's text gets this far, as it does when written in capitals, it is split into three words.
  static const Regex word(R"(<\|(?:start|end)oftext\|>|'(?:[stmd]|re|ve|ll)|\p{L}+|\p{N}|[^ \p{L}\p{N}]+)");
  std::vector<std::string> words;
  for (std::string& each : word.matches(normalised)) {
    if (each.ends_with("oftext|>")) {
      words.insert(words.end(), {"<|", each.substr(2, each.size() - 4), "|>"});
    } else {
      words.push_back(std::move(each));
    }
  }
  return words;
}

/// `added` is tokenizer.json's list of added tokens.
Tokenizer::Vocabulary assemble(const fs::path& folder, const Json& pieces, const BytePairEncoding::Merges& merges,
                               Json added, const std::string& padding) {
  Json config = read_if_there(folder / "tokenizer_config.json");
  if (config.contains("added_tokens_decoder")) {
    added = Json::array();
    for (const auto& [id, token] : config["added_tokens_decoder"].items()) {
      added.emplace_back(token)["id"] = Json::parse(id);
    }
  } else {
    config.update(read_if_there(folder / "special_tokens_map.json"));
  }
  if (!padding.empty()) config["pad_token"] = padding;

  BytePairEncoding::Ids ids = ids_in(pieces);
  // This says, for each added token, whether it is matched against the normalised text.
  std::map<std::string, bool> is_normalised;
  for (const Json& token : added) {
    const auto text = token.at("content").get<std::string>();
    ids.emplace(text, to_id(token.at("id")));
    is_normalised[text] = token.value("normalized", false);
  }
  // A special token is also an added token. So if the pad token is "!", each "!" in a prompt becomes the pad token.
  const auto special = [&](const char* role, const char* usual) {
    const Json token = config.value(role, Json()).is_null() ? Json(usual) : config[role];
    const auto text = (token.is_object() ? token.at("content") : token).get<std::string>();
    require<Error>(ids.contains(text), "its {} {} is not in the vocabulary", role, excerpt(text));
    is_normalised.emplace(text, token.is_object() && token.value("normalized", false));
    return ids[text];
  };
  Tokenizer::Vocabulary vocabulary{.append = {},
                                   .added = {},
                                   .eos_token_id = special("eos_token", "<|endoftext|>"),
                                   .bos_token_id = special("bos_token", "<|startoftext|>"),
                                   .padding = special("pad_token", "<|endoftext|>"),
                                   .size = std::ssize(ids)};
  const auto pairs = std::make_shared<BytePairEncoding>(ids, merges, "</w>", special("unk_token", "<|endoftext|>"));

  Tokenizer::Vocabulary inner = vocabulary;
  for (const auto& [text, normalised] : is_normalised) {
    (normalised ? inner : vocabulary).added.push_back({.text = normalised ? normalise(text) : text, .id = ids[text]});
  }
  inner.append = [pairs](std::string_view text, Tokens& tokens) {
    for (const std::string& word : words_of(text)) pairs->append(word, tokens);
  };
  vocabulary.append = [inner](std::string_view text, Tokens& tokens) { append_tokens(inner, normalise(text), tokens); };
  return vocabulary;
}

}  // namespace

Tokenizer::Vocabulary read_clip_vocabulary(const fs::path& file, const Json& pieces, const std::string& padding) {
  const fs::path folder = file.parent_path();
  return read_or_refuse(folder, "CLIP",
                        [&] { return assemble(folder, pieces, read_merges(folder), Json::array(), padding); });
}

Tokenizer::Vocabulary read_clip_tokenizer(const fs::path& folder, const Json& tokenizer, const std::string& padding) {
  return read_or_refuse(folder, "CLIP", [&] {
    const Json& model = tokenizer.at("model");
    require<Error>(model.value("end_of_word_suffix", Json()) == "</w>", "its words do not end in </w>");
    return assemble(folder, model.at("vocab"), merges_in(model.at("merges")), tokenizer.at("added_tokens"), padding);
  });
}

}  // namespace upslope
