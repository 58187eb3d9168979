#include "support/stored.h"
#include "upslope/core/shape_device.h"
#include "upslope/io/checkpoint.h"
#include "upslope/io/json.h"
#include "upslope/io/layouts/checkpoint_tables.h"
#include "upslope/io/random_model.h"
#include "upslope/models/encoders/qwen/checkpoints.h"
#include "upslope/models/encoders/qwen/text_encoder.h"

namespace upslope::test {
namespace {

// These are the texts of tests/reference/make_qwen_encoders.py.
constexpr std::string_view qwen_prompt =
    "<|im_start|>user\nA red ball<|image_pad|>, 雪<|im_end|>\n<|im_start|>assistant\n";
constexpr std::string_view qwen_pictured =
    "<|im_start|>user\nPicture 1: <|vision_start|><|image_pad|><|vision_end|> and <|vision_start|><|image_pad|>"
    "<|vision_end|><|vision_start|><|image_pad|><|vision_end|> with a ball<|im_end|>\n";

fs::path qwen_data(const std::string& name) { return data("qwen-encoders/" + name); }

/// An encoder, opened as a family would open it.
struct OpenedQwen {
  explicit OpenedQwen(const ModelFiles& files) : weights(files.weights("text_encoder")), encoder(files, *weights) {}
  explicit OpenedQwen(const ModelRequest& request)
      : OpenedQwen(*open_model_files(
            request, {{"Any", {"AnyPipeline"}, {.components = {{"text_encoder", &qwen::architecture()}}}}})) {}
  explicit OpenedQwen(const std::string& name) : OpenedQwen(ModelRequest{.folder = qwen_data(name)}) {}

  /// Encodes a text as the second of two, and counts the layers.
  qwen::EncodedText encode(const Tokens& text, const qwen::EncodeOptions& options, Placement placement) {
    Listener nobody;
    Tokens other = text;
    other.insert(other.begin(), {7, 8});
    layers_run = 0;
    return encoder(std::array{other, text}, options, {placement, &nobody, [&] { ++layers_run; }})[1];
  }

  std::shared_ptr<WeightSource> weights;
  qwen::TextEncoder encoder;
  int64_t layers_run = 0;
};

std::vector<Picture> stored_pictures(const Stored& stored) {
  std::vector<Picture> pictures;
  for (const char* name : {"picture.0", "picture.1", "picture.2"}) {
    const Exact values = stored.values(name);
    const Shape shape = stored.weight(name).shape();
    pictures.push_back({shape[0], shape[1], {values.begin(), values.end()}});
  }
  return pictures;
}

class QwenEncoder : public DeviceTest {
 protected:
  static testing::AssertionResult matches(const Stored& stored, const std::string& name,
                                          const qwen::EncodedText& text) {
    return stored.matches(name, values_of(text.states), dtype(), 1e-5);
  }

  void expect_text_results(OpenedQwen opened, const Stored& stored) const {
    Tokens tokens = opened.encoder.tokenize(qwen_prompt);
    EXPECT_TRUE(matches(stored, "last", opened.encode(tokens, {}, placement())));
    EXPECT_TRUE(matches(stored, "padded",
                        opened.encode(tokens, {.hidden_states = {2, 0, 1}, .padded_length = 40}, placement())));
    EXPECT_EQ(opened.layers_run, 2);
    // Padding that is masked and takes no positions can be left out.
    const Tokens suffix(tokens.end() - 5, tokens.end());
    tokens.insert(tokens.end(), suffix.begin(), suffix.end());
    EXPECT_TRUE(matches(stored, "gapped", opened.encode(tokens, {.hidden_states = {1, 2}, .dropped = 3}, placement())));
  }
};
MARK_SUITE(QwenEncoder, long_tier.on("npu"), long_tier.on("composed"));
UPSLOPE_ON_EVERY_DEVICE(QwenEncoder, true);

TEST_P(QwenEncoder, EqualsTransformers) {
  for (const std::string name : {"qwen3", "qwen2_5_vl", "qwen3_vl"}) {
    SCOPED_TRACE(name);
    expect_text_results(OpenedQwen(name), Stored("qwen-encoders/" + name));
  }
}

TEST_P(QwenEncoder, EqualsTransformersWithPictures) {
  for (const std::string name : {"qwen2_5_vl", "qwen3_vl"}) {
    SCOPED_TRACE(name);
    OpenedQwen opened(name);
    const Stored stored("qwen-encoders/" + name);
    const std::vector<Picture> pictures = stored_pictures(stored);
    const Tokens tokens = opened.encoder.tokenize(qwen_pictured);
    const qwen::EncodedText text =
        opened.encode(tokens, {.hidden_states = {1, 2, 3}, .dropped = 2, .pictures = pictures}, placement());
    EXPECT_TRUE(matches(stored, "pictured", text));
    EXPECT_EQ(opened.layers_run, opened.encoder.vision_layers() + 3);
    Exact rows;
    for (const Range& picture : text.pictures) {
      for (int64_t row = picture.first; row < picture.end(); ++row) rows.push_back(static_cast<double>(row));
    }
    EXPECT_EQ(rows, stored.values("picture_rows"));
    EXPECT_TRUE(
        matches(stored, "unnormed", opened.encode(tokens, {.final_norm = false, .pictures = pictures}, placement())));
  }
}

TEST_P(QwenEncoder, ReadsAQuantisedGgufWithItsTokenizerAndALora) {
  const Scratch model;
  write_file(model / "model_index.json", "{}");
  fs::create_directory(model / "text_encoder");
  write_file(model / "text_encoder/config.json", R"({"model_type": "qwen3", "rope_theta": 300})");
  expect_text_results(OpenedQwen(ModelRequest{.folder = model.path(),
                                              .components = {{"text_encoder", qwen_data("qwen3-q8_0.gguf")}},
                                              .loras = {{qwen_data("lora.safetensors")}}}),
                      Stored("qwen-encoders/gguf"));
}

MARK(needs_folder("UPSLOPE_TEST_SMOLLM2"), long_tier, slow_tier.on("npu"), unsanitized);
TEST_P(QwenEncoder, EqualsTransformersOnSmolLm2) {
  const fs::path folder = outside_folder("UPSLOPE_TEST_SMOLLM2");
  const Stored stored("qwen-encoders/smollm2");
  Checkpoint weights(folder, "model", &qwen::architecture());
  const qwen::TextEncoder encoder(Tokenizer(qwen_data("qwen3/tokenizer")), Config(folder / "config.json"),
                                  {Json::object(), ""}, weights);
  const Exact tokens = stored.values("tokens");
  Listener nobody;
  const auto encoded = encoder(std::array{Tokens(tokens.begin(), tokens.end())},
                               {.hidden_states = {9, -1}, .dropped = 2}, {placement(), &nobody, [] {}});
  EXPECT_TRUE(matches(stored, "states", encoded[0]));
}

TEST(QwenFiles, ShapesGiveTheConfigOfASingleFile) {
  for (const std::string name : {"qwen3", "qwen2_5_vl", "qwen3_vl"}) {
    const Config whole(qwen_data(name) / "text_encoder/config.json");
    Json given = whole.json();
    for (const char* part : {"", "/text_config", "/vision_config"}) {
      if (!given.contains(Json::json_pointer(part))) continue;
      Json& sizes = given[Json::json_pointer(part)];
      for (const char* key : {"vocab_size", "intermediate_size", "num_hidden_layers", "num_key_value_heads", "head_dim",
                              "attention_bias", "patch_size", "out_hidden_size", "num_position_embeddings"}) {
        sizes.erase(key);
      }
    }
    const Scratch model;
    write_file(model / "model_index.json", "{}");
    fs::copy(qwen_data(name) / "text_encoder/model.safetensors", model / "qwen.safetensors");
    const auto open = [&](std::string_view config) {
      return open_model_files(
          {.folder = model.path(), .components = {{"text_encoder", model / "qwen.safetensors"}}},
          {{"Any", {"AnyPipeline"}, {.components = {{"text_encoder", &qwen::architecture(), std::string(config)}}}}});
    };
    EXPECT_TRUE(qwen::EncoderConfig::read(open(given.dump())->config("text_encoder")) ==
                qwen::EncoderConfig::read(whole))
        << name;
    if (name == "qwen2_5_vl") continue;  // Only its own config tells so narrow a model's heads.
    EXPECT_TRUE(throws<InputError>([&] { open(name == "qwen3" ? qwen::qwen2_5_vl_7b_config : qwen::qwen3_4b_config); },
                                   {"seems to hold a " + name}));
  }
}

TEST(QwenFiles, TheNamesOfEveryClassAreKnown) {
  for (const std::string prefix : {"", "model.", "language_model.", "model.language_model."}) {
    const auto& layouts = qwen::architecture().layouts;
    const auto layout =
        std::ranges::find(layouts, prefix + "layers.0.post_attention_layernorm.weight", &WeightLayout::marker);
    ASSERT_NE(layout, layouts.end());
    for (const std::string name : {"embed_tokens.weight", "layers.1.mlp.up_proj.weight", "norm.weight"}) {
      EXPECT_EQ(convert_key(prefix + name, layout->rules({})).names.at(0), "model." + name);
    }
    for (const char* name : {"visual.pos_embed.weight", "model.visual.pos_embed.weight"}) {
      EXPECT_EQ(convert_key(name, layout->rules({})).names.at(0), "visual.pos_embed.weight");
    }
  }
}

MARK(needs_folder("UPSLOPE_TEST_REAL_CONFIGS"));
TEST(QwenFiles, TheBuiltInConfigsAreThePublishedOnes) {
  for (const auto& [name, built_in] : {std::pair{"Z-Image-Turbo", qwen::qwen3_4b_config},
                                       {"FLUX.2-klein-9B", qwen::qwen3_8b_config},
                                       {"Qwen-Image-Edit-2509", qwen::qwen2_5_vl_7b_config},
                                       {"Krea-2-Raw", qwen::qwen3_vl_4b_config},
                                       {"Qwen-Image-2.1", qwen::qwen3_vl_8b_config}}) {
    Json published = read_json_object(outside_folder("UPSLOPE_TEST_REAL_CONFIGS") / name / "text_encoder/config.json");
    const auto wanted = qwen::EncoderConfig::read({Json::parse(built_in), name});
    EXPECT_TRUE(qwen::EncoderConfig::read({published, name}) == wanted) << name;
    if (!published.contains("hidden_size")) continue;
    published.erase("text_config");  // Early releases of transformers 4 saved none.
    EXPECT_TRUE(qwen::EncoderConfig::read({published, name}) == wanted) << name;
  }
}

TEST(QwenFiles, RandomModelsOfTheRealSizesHaveADryRun) {
  ShapeDevice device(true);
  const std::vector<Picture> pictures(3, {64, 96, std::vector<uint8_t>(64 * 96 * 3)});
  for (const std::string_view config : {qwen::qwen3_4b_config, qwen::qwen2_5_vl_7b_config, qwen::qwen3_vl_8b_config}) {
    OpenedQwen opened(
        *random_model("random", fmt::format(R"({{"text_encoder": {}}})", config), {.layers = 2, .is_blank = true}));
    qwen::EncodeOptions options{.hidden_states = {9, 18, 27}, .padded_length = 512};
    if (opened.encoder.vision_layers() > 0) options.pictures = pictures;
    const qwen::EncodedText text =
        opened.encode(opened.encoder.tokenize(qwen_pictured), options, {&device, DType::bf16});
    EXPECT_EQ(text.states.shape(), (Shape{1, 512, 3 * opened.encoder.width()}));
    EXPECT_EQ(opened.layers_run, options.pictures ? 4 : 2);
  }
}

TEST(QwenPrompt, ALongOneIsCutWithAWarning) {
  struct Warnings final : Listener {
    void warn(const Message& /*message*/) override { ++count; }
    int count = 0;
  } warnings;
  const OpenedQwen opened("qwen3");
  const qwen::PromptTemplate chat{"<|im_start|>user\n", "<|im_end|>"};
  Tokens whole = opened.encoder.tokenize("<|im_start|>user\nball<|im_end|>");
  EXPECT_EQ(opened.encoder.tokenize(chat, "ball", std::ssize(whole), "the limit", warnings), whole);
  EXPECT_EQ(warnings.count, 0);
  whole.pop_back();
  EXPECT_EQ(opened.encoder.tokenize(chat, "ball", std::ssize(whole), "the limit", warnings), whole);
  EXPECT_EQ(warnings.count, 1);
}

TEST(QwenPrompt, WhatCannotBeEncodedIsRefused) {
  const auto refuses = [](const std::string& name, std::string_view text, const qwen::EncodeOptions& options,
                          const std::string& cause) {
    OpenedQwen opened(name);
    return throws<InputError>(
        [&] { opened.encode(opened.encoder.tokenize(text), options, {&open_device("cpu"), DType::f32}); }, {cause});
  };
  const std::vector<Picture> one{{8, 8, std::vector<uint8_t>(8 * 8 * 3)}};
  const std::vector<Picture> thin{{1, 201, std::vector<uint8_t>(201 * 3)}};
  EXPECT_TRUE(refuses("qwen3", "<|image_pad|>", {.pictures = one}, "has no vision tower"));
  EXPECT_TRUE(refuses("qwen2_5_vl", "<|image_pad|> <|image_pad|>", {.pictures = one}, "holds <|image_pad|>"));
  EXPECT_TRUE(refuses("qwen3_vl", "<|image_pad|>", {.pictures = std::span<const Picture>()}, "holds <|image_pad|>"));
  EXPECT_TRUE(refuses("qwen3_vl", "<|image_pad|> <|video_pad|>", {.pictures = one}, "holds <|video_pad|>"));
  EXPECT_TRUE(refuses("qwen3_vl", "a", {.pictures = one}, "places for 0 of its 1"));
  EXPECT_TRUE(refuses("qwen3_vl", "<|image_pad|>", {.pictures = thin}, "200 times"));
  EXPECT_TRUE(refuses("qwen3", "a", {.hidden_states = {4}}, "has 3 layers"));
  EXPECT_TRUE(refuses("qwen3", "a", {.dropped = 34}, "none is left"));
  for (const char* config : {R"({"rope_scaling": {"rope_type": "yarn"}})", R"({"use_sliding_window": true})",
                             R"({"model_type": "gemma"})"}) {
    const Json json = Json::parse(config);
    EXPECT_TRUE(throws<InputError>([&] { qwen::EncoderConfig::read({json, "config.json"}); }, {json.begin().key()}));
  }
}

}  // namespace
}  // namespace upslope::test
