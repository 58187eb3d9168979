#include "upslope/io/random_model.h"

#include "upslope/io/json.h"
#include "upslope/io/random_weights.h"
#include "upslope/io/text/qwen_tokenizer.h"

namespace upslope {
namespace {

/// A token for each word gives a prompt's template about its real length. The ids are below 110, except the image's.
Tokenizer made_up_qwen_tokenizer(const Config& encoder) {
  Tokenizer::Vocabulary vocabulary;
  vocabulary.append = [](std::string_view text, Tokens& tokens) {
    for (const std::string& word : qwen_words(text)) {
      int32_t hash = 0;
      for (const unsigned char byte : word) hash = ((31 * hash) + byte) % 97;
      tokens.push_back(10 + hash);
    }
  };
  for (const char* text :
       {"<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<think>", "</think>"}) {
    vocabulary.added.push_back({text, static_cast<int32_t>(vocabulary.added.size())});
  }
  if (encoder.has("image_token_id")) {
    vocabulary.added.push_back({"<|image_pad|>", static_cast<int32_t>(encoder.size("image_token_id", 0))});
  }
  return Tokenizer(vocabulary);
}

/// Cuts a network, and those nested in it, to `most` blocks. A text encoder's former depth is kept as "uncut_layers",
/// since a pipeline asks for its hidden states by number.
void cut_depth(Json& config, int64_t most) {
  if (config.contains("num_hidden_layers")) config["uncut_layers"] = config["num_hidden_layers"];
  for (const char* key : {"num_layers", "num_single_layers", "num_hidden_layers", "n_layers", "depth"}) {
    if (config.contains(key)) config[key] = std::min(most, config[key].get<int64_t>());
  }
  for (const char* key : {"text_config", "vision_config"}) {
    if (config.contains(key)) cut_depth(config[key], most);
  }
}

class RandomModel final : public ModelFiles {
 public:
  RandomModel(std::string name, Json configs, const RandomModelOptions& options)
      : name_(std::move(name)), configs_(std::move(configs)), options_(options) {}

  std::string name() const override { return name_; }
  Config index() const override { return config("index"); }
  bool has(const std::string& component) const override { return configs_.contains(component); }
  Config config(const std::string& component) const override {
    return {configs_.value(component, Json::object()), name_ + "'s " + component};
  }

  std::shared_ptr<WeightSource> weights(const std::string& component) const override {
    return std::make_shared<RandomWeights>(options_.is_blank,
                                           component.starts_with("transformer") ? options_.encoding : Encoding::plain);
  }

  Tokenizer tokenizer(const std::string& /*component*/) const override {
    const Config encoder = config("text_encoder");
    if (encoder.text("model_type", "").starts_with("qwen")) return made_up_qwen_tokenizer(encoder);
    const auto append = [](std::string_view text, Tokens& tokens) {
      for (const unsigned char byte : text) tokens.push_back(2 + (byte % 100));
    };
    return Tokenizer({.append = append, .added = {}, .eos_token_id = 1});
  }

 private:
  std::string name_;
  Json configs_;
  RandomModelOptions options_;
};

}  // namespace

std::shared_ptr<const ModelFiles> random_model(std::string name, std::string_view configs,
                                               const RandomModelOptions& options) {
  Json json = parse_json_object(configs, name);
  for (Json& component : json) {
    if (options.layers) cut_depth(component, *options.layers);
  }
  return std::make_shared<RandomModel>(std::move(name), std::move(json), options);
}

}  // namespace upslope
