// Implements the parts of Hugging Face's tokenizer.json that Unigram tokenizers use. Any other part is refused by name.

#include "upslope/core/error.h"
#include "upslope/io/json.h"
#include "upslope/io/text/clip_tokenizer.h"
#include "upslope/io/text/precompiled_charsmap.h"
#include "upslope/io/text/qwen_tokenizer.h"
#include "upslope/io/text/regex.h"
#include "upslope/io/text/tokenizer.h"
#include "upslope/io/text/unicode.h"
#include "upslope/io/text/unigram.h"

namespace upslope {
namespace {

using Words = std::vector<std::string>;

/// A step is a normaliser or a pre-tokenizer. Both turn one piece of text into any number of pieces.
using Step = std::function<Words(const std::string&)>;

Step replacing(Regex pattern, std::string replacement) {
  return [pattern = std::move(pattern), replacement = std::move(replacement)](const std::string& text) {
    return Words{pattern.replace(text, replacement)};
  };
}

Step matching(Regex word) {
  return [word = std::move(word)](const std::string& text) { return word.matches(text); };
}

Step splitting_at_space() { return matching(Regex(R"(\P{White_Space}+)")); }

Step stripping_the_end() { return replacing(Regex(R"((?<!\p{White_Space})\p{White_Space}+$)"), ""); }

void add_metaspace(const Json& json, std::vector<Step>& steps) {
  const auto mark = json.at("replacement").get<std::string>();
  const std::string scheme = json.value("prepend_scheme", json.value("add_prefix_space", true) ? "always" : "never");
  require<Error>(scheme == "always" || scheme == "first" || scheme == "never", "prepend_scheme {} is not supported",
                 excerpt(scheme));
  steps.push_back(replacing(Regex(" "), mark));
  // transformers' T5Tokenizer treats "first" as "always".
  if (scheme != "never") {
    steps.emplace_back([mark](const std::string& text) { return Words{text.starts_with(mark) ? text : mark + text}; });
  }
  const auto code = static_cast<uint32_t>(first_code_point(mark));
  if (json.value("split", true)) steps.push_back(matching(Regex(fmt::format(R"((?s).[^\x{{{:x}}}]*)", code))));
}

void add_steps(const Json& json, std::vector<Step>& steps) {
  if (json.is_null()) return;
  const auto type = json.at("type").get<std::string>();
  if (type == "Sequence") {
    for (const Json& step : json.at(json.contains("normalizers") ? "normalizers" : "pretokenizers"))
      add_steps(step, steps);
  } else if (type == "Precompiled") {
    const auto map = PrecompiledCharsmap::from_base64(json.at("precompiled_charsmap").get_ref<const std::string&>());
    steps.emplace_back([map](const std::string& text) { return Words{map.apply(text)}; });
    steps.push_back(splitting_at_space());  // transformers' T5Tokenizer splits here, whatever the file says.
  } else if (type == "NFKC") {
    steps.emplace_back([](const std::string& text) { return Words{nfkc(text)}; });
  } else if (type == "Strip") {
    if (json.at("strip_left").get<bool>()) steps.push_back(replacing(Regex(R"(^\s+)"), ""));
    if (json.at("strip_right").get<bool>()) steps.push_back(stripping_the_end());
  } else if (type == "Replace") {
    const Json& pattern = json.at("pattern");
    steps.push_back(replacing(pattern.contains("Regex") ? Regex(pattern["Regex"].get<std::string>())
                                                        : Regex::literal(pattern.at("String").get<std::string>()),
                              json.at("content").get<std::string>()));
  } else if (type == "WhitespaceSplit") {
    steps.push_back(splitting_at_space());
  } else if (type == "Metaspace") {
    add_metaspace(json, steps);
  } else {
    throw Error("the step {} is not supported", excerpt(type));
  }
}

Words run_steps(const std::vector<Step>& steps, std::string_view text) {
  Words words{std::string(text)};
  for (const Step& step : steps) {
    Words next;
    for (const std::string& word : words) {
      if (word.empty()) continue;
      for (std::string& piece : step(word)) next.push_back(std::move(piece));
    }
    words = std::move(next);
  }
  return words;
}

Tokenizer::Vocabulary read_vocabulary(const Json& json) {
  const Json& model = json.at("model");
  const std::string type = model.value("type", "Unigram");
  require<Error>(type == "Unigram", "its model is {}, but T5's is Unigram", excerpt(type));
  const auto unigram =
      std::make_shared<Unigram>(model.at("vocab").get<std::vector<std::pair<std::string, double>>>(),
                                model.at("unk_id").get<int32_t>(), model.value("byte_fallback", false));
  // transformers makes no token of a space that comes before an added token.
  std::vector<Step> steps{stripping_the_end()};
  add_steps(json.at("normalizer"), steps);
  add_steps(json.at("pre_tokenizer"), steps);

  std::vector<Tokenizer::AddedToken> added;
  for (const Json& token : json.at("added_tokens")) {
    added.push_back({.text = token.at("content").get<std::string>(), .id = token.at("id").get<int32_t>()});
  }
  const auto end = std::ranges::find(added, "</s>", &Tokenizer::AddedToken::text);
  require<Error>(end != added.end(), "it has no </s> token");
  const auto append = [unigram, steps](std::string_view text, Tokens& tokens) {
    for (const std::string& word : run_steps(steps, text)) unigram->append(word, tokens);
  };
  return {.append = append, .added = added, .eos_token_id = end->id, .size = std::ssize(model.at("vocab"))};
}

}  // namespace

Tokenizer::Vocabulary read_tokenizer_json(const std::filesystem::path& path, const std::string& clip_padding) {
  const Json json = read_json_object(path);
  if (const Json::json_pointer type("/model/type"); json.contains(type) && json[type] == "BPE") {
    const Json suffix = json["model"].value("end_of_word_suffix", Json());
    if (suffix.is_null() || suffix == Json("")) return read_qwen_tokenizer(path.parent_path(), json);
    return read_clip_tokenizer(path.parent_path(), json, clip_padding);
  }
  if (json.contains("<|startoftext|>") || json.contains("a</w>")) return read_clip_vocabulary(path, json, clip_padding);
  if (path.filename() == "vocab.json") return read_qwen_vocabulary(path.parent_path(), json);
  try {
    return read_vocabulary(json);
  } catch (const std::exception& error) {
    throw InputError("{} is not a T5 tokenizer: {}. Download it again, or leave spiece.model in its place",
                     path.string(), error.what());
  }
}

}  // namespace upslope
