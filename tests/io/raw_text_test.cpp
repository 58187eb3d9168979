#include <ctime>

#include "support/files.h"
#include "support/marks.h"
#include "upslope/core/error.h"
#include "upslope/io/json.h"
#include "upslope/io/text/tokenizer.h"

namespace upslope::test {
namespace {

const Json& stored() {
  static const Json json = read_json_object(data("raw-text.json"));
  return json;
}

void expect_tokens(const Tokenizer& tokenizer, const Json& expected) {
  for (size_t i = 0; i < stored()["texts"].size(); ++i) {
    const Json& text = stored()["texts"][i];
    EXPECT_EQ(tokenizer.encode(text.get<std::string>(), 77), expected[i].get<Tokens>()) << excerpt(text);
  }
}

void expect_clip_tokens(const fs::path& folder, const std::vector<std::string>& files, const Json& setups) {
  for (const auto& [name, setup] : setups.items()) {
    SCOPED_TRACE(name);
    const Scratch scratch;
    for (const std::string& file : files) fs::copy(folder / file, scratch.path());
    for (const auto& [file, content] : setup["files"].items()) write_file(scratch / file, content.dump());
    const Tokenizer tokenizer(scratch.path());
    EXPECT_EQ(tokenizer.padding(), setup["padding"].get<int32_t>());
    expect_tokens(tokenizer, setup["tokens"]);
  }
}

TEST(ClipTokenizer, EqualsHuggingFaceFromEitherForm) {
  expect_clip_tokens(data("clip-tokenizer"), {"vocab.json", "merges.txt"}, stored().at("made-up"));
  expect_clip_tokens(data("clip-tokenizer"), {"tokenizer.json"}, stored().at("made-up"));
}

MARK(needs_folder("UPSLOPE_TEST_CLIP_TOKENIZER"));
TEST(ClipTokenizer, EqualsHuggingFaceOnTheRealVocabulary) {
  const fs::path folder = outside_folder("UPSLOPE_TEST_CLIP_TOKENIZER");
  expect_clip_tokens(folder, {"vocab.json", "merges.txt"}, stored().at("clip"));
}

TEST(ClipTokenizer, IsQuickOnTheLongestWord) {
  const Tokenizer tokenizer(data("clip-tokenizer"));
  for (const std::string_view unit : {"a", "the", "\u0301\u0323", "\u0f73"}) {
    std::string word;
    while (word.size() + unit.size() <= 100'000) word += unit;
    const std::clock_t start = std::clock();
    EXPECT_EQ(tokenizer.encode(word, 77).size(), 77U);
    EXPECT_LT(std::clock() - start, 2 * CLOCKS_PER_SEC) << unit;
  }
}

TEST(ClipTokenizer, SaysWhatIsWrong) {
  const auto refuses = [](const std::string& file, const std::string& text, const std::string& message) {
    const Scratch scratch;
    for (const char* each : {"vocab.json", "merges.txt"}) fs::copy(data("clip-tokenizer") / each, scratch.path());
    write_file(scratch / file, text);
    return throws<InputError>([&] { const Tokenizer unused(scratch.path()); }, {scratch.path(), message, "Download"});
  };
  EXPECT_TRUE(refuses("merges.txt", "", "merges.txt is empty"));
  EXPECT_TRUE(refuses("merges.txt", "#version: 0.2\nab\n", "\"ab\" is not two pieces"));
  EXPECT_TRUE(refuses("merges.txt", "q z\n", "merge 1 needs \"qz\""));
  EXPECT_TRUE(refuses("merges.txt", "\xff \xfe\n", "UTF-8"));
  EXPECT_TRUE(refuses("vocab.json", R"({"a": -1})", "-1 is not a token's number"));
  EXPECT_TRUE(refuses("tokenizer_config.json", R"({"pad_token": "<pad>"})", "pad_token \"<pad>\""));
  EXPECT_TRUE(refuses("tokenizer.json", R"({"model": {"type": "BPE", "end_of_word_suffix": "@@"}})", "</w>"));
}

MARK(needs_folder("UPSLOPE_TEST_T5_TOKENIZER"));
TEST(Tokenizer, EqualsHuggingFaceOnRawTextWithRealT5Files) {
  const fs::path folder = outside_folder("UPSLOPE_TEST_T5_TOKENIZER");
  for (const char* file : {"tokenizer.json", "spiece.model"}) {
    SCOPED_TRACE(file);
    const Scratch alone;
    fs::copy(folder / file, alone.path());
    expect_tokens(Tokenizer(alone.path()), stored().at("t5"));
  }
}

}  // namespace
}  // namespace upslope::test
