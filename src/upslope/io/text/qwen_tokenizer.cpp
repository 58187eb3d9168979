#include "upslope/io/text/qwen_tokenizer.h"

#include "upslope/core/error.h"
#include "upslope/io/config.h"
#include "upslope/io/text/bpe_files.h"
#include "upslope/io/text/regex.h"
#include "upslope/io/text/unicode.h"

namespace upslope {
namespace {

constexpr std::string_view qwen_pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

/// `token` is an entry of tokenizer.json's added_tokens, or of tokenizer_config.json's added_tokens_decoder.
void add_listed_token(const Json& token, const Json& id, QwenPieces& pieces) {
  const auto text = token.at("content").get<std::string>();
  for (const char* key : {"lstrip", "rstrip", "single_word"}) {
    require<Error>(!token.value(key, false), "its token {} has {}, which is not supported", excerpt(text), key);
  }
  pieces.ids.emplace(text, to_id(id));
  pieces.added[text] = token.value("normalized", false);
}

/// A special token is also an added token, and gets the next id if the vocabulary lacks it. Returns its text.
std::string add_special_token(const Json& token, QwenPieces& pieces) {
  auto text = (token.is_object() ? token.at("content") : token).get<std::string>();
  pieces.ids.emplace(text, static_cast<int32_t>(pieces.ids.size()));
  pieces.added[text] = false;
  return text;
}

void add_special_tokens(const Json& config, QwenPieces& pieces) {
  const Json usual = pieces.padding;
  for (const std::string_view role : {"bos_token", "eos_token", "unk_token", "pad_token"}) {
    const Json token = config.value(role, role == "bos_token" ? Json() : usual);
    if (token.is_null()) continue;
    const std::string text = add_special_token(token, pieces);
    if (role == "pad_token") pieces.padding = text;
  }
  for (const char* key : {"additional_special_tokens", "extra_special_tokens"}) {
    for (const Json& token : config.value(key, Json())) add_special_token(token, pieces);
  }
}

/// Refuses the settings with which transformers would give other tokens. `tokenizer` is tokenizer.json, or empty.
void require_qwen_settings(const Config& config, const Json& tokenizer) {
  for (const char* key : {"add_prefix_space", "split_special_tokens", "add_bos_token", "add_eos_token"}) {
    config.require_one_of(key, {"false", "null"});
  }
  config.require_one_of("truncation_side", {R"("right")"});
  // The pipelines that use a processor remove their padding, so its side does not matter to them.
  if (!config.has("processor_class")) config.require_one_of("padding_side", {R"("right")"});
  require<Error>(tokenizer.value("post_processor", Json()).dump().find("SpecialToken") == std::string::npos,
                 "its post_processor adds tokens");
  const auto at = [&](const char* path) { return tokenizer.value(Json::json_pointer(path), Json()); };
  const bool splits_as_qwen =
      at("/normalizer/type") == "NFC" && at("/pre_tokenizer/pretokenizers/0/pattern/Regex") == Json(qwen_pattern);
  config.require(splits_as_qwen || config.text("tokenizer_class", "Qwen2").starts_with("Qwen2"), "tokenizer_class",
                 "Qwen2Tokenizer");
}

Tokenizer::Vocabulary with_configs(const std::filesystem::path& folder, QwenPieces pieces, const Json& tokenizer) {
  Json config = read_if_there(folder / "tokenizer_config.json");
  require_qwen_settings({config, folder / "tokenizer_config.json"}, tokenizer);
  if (config.contains("added_tokens_decoder")) {
    for (const auto& [id, token] : config["added_tokens_decoder"].items()) {
      add_listed_token(token, Json::parse(id), pieces);
    }
  } else {
    config.update(read_if_there(folder / "special_tokens_map.json"));
    const Json plain = read_if_there(folder / "added_tokens.json");
    for (const auto& [text, id] : plain.items())
      add_listed_token({{"content", text}, {"normalized", true}}, id, pieces);
    for (const Json& token : tokenizer.value("added_tokens", Json())) add_listed_token(token, token.at("id"), pieces);
  }
  add_special_tokens(config, pieces);
  return qwen_vocabulary(pieces);
}

}  // namespace

std::vector<std::string> qwen_words(std::string_view text) {
  // PCRE2's \s takes in the Mongolian vowel separator, which is not white space to Unicode or to transformers.
  static const Regex word(Regex::literal(R"(\S)").replace(
      Regex::literal(R"(\s)").replace(qwen_pattern, R"(\p{White_Space})"), R"(\P{White_Space})"));
  return word.matches(text);
}

Tokenizer::Vocabulary qwen_vocabulary(const QwenPieces& pieces) {
  require<Error>(pieces.ids.contains(pieces.padding), "it has no pad token {}", excerpt(pieces.padding));
  const auto pairs = std::make_shared<BytePairEncoding>(pieces.ids, pieces.merges, "", std::nullopt);
  Tokenizer::Vocabulary outer{
      .append = {}, .added = {}, .padding = pieces.ids.at(pieces.padding), .size = std::ssize(pieces.ids)};
  Tokenizer::Vocabulary inner;
  for (const auto& [text, normalised] : pieces.added) {
    (normalised ? inner : outer).added.push_back({.text = normalised ? nfc(text) : text, .id = pieces.ids.at(text)});
  }
  inner.append = [pairs](std::string_view text, Tokens& tokens) {
    for (const std::string& word : qwen_words(text)) pairs->append(word, tokens);
  };
  outer.append = [inner](std::string_view text, Tokens& tokens) { append_tokens(inner, nfc(text), tokens); };
  return outer;
}

Tokenizer::Vocabulary read_qwen_vocabulary(const std::filesystem::path& folder, const Json& pieces) {
  return read_or_refuse(folder, "Qwen", [&] {
    return with_configs(folder, {.ids = ids_in(pieces), .merges = read_merges(folder), .added = {}}, Json::object());
  });
}

Tokenizer::Vocabulary read_qwen_tokenizer(const std::filesystem::path& folder, const Json& tokenizer) {
  return read_or_refuse(folder, "Qwen", [&] {
    const Json& model = tokenizer.at("model");
    return with_configs(
        folder, {.ids = ids_in(model.at("vocab")), .merges = merges_in(model.at("merges")), .added = {}}, tokenizer);
  });
}

}  // namespace upslope
