#include "upslope/models/encoders/clip/text_encoder.h"

#include <algorithm>

#include "upslope/models/encoders/prompt_tokens.h"
#include "upslope/models/encoders/resident_layers.h"
#include "upslope/ops/elementwise.h"

namespace upslope::clip {
namespace {

Tensor causal_mask(int64_t tokens, Device& device) {
  constexpr float hidden = -1e30F;
  std::vector<float> mask;
  for (int64_t query = 0; query < tokens; ++query) {
    for (int64_t key = 0; key < tokens; ++key) mask.push_back(key > query ? hidden : 0);
  }
  return Tensor::from_host(mask, {tokens, tokens}, device);
}

}  // namespace

TextEncoder::TextEncoder(Tokenizer tokenizer, const Config& config, WeightSource& weights, Pooling pooling)
    : tokenizer_(std::move(tokenizer)),
      tower_(TowerConfig::read(config, 512, 8)),
      vocabulary_(config.size("vocab_size", 49408)),
      positions_(config.size("max_position_embeddings", 77)),
      tokens_(positions_),
      weights_(&weights) {
  config.require_one_of("model_type", {R"("clip_text_model")"});
  config.require(positions_ >= 2 && positions_ <= 2048, "max_position_embeddings", "from 2 to 2048");
  if (pooling == Pooling::projected) projection_ = config.size("projection_dim", 512);
}

std::vector<TextEncoder::Output> TextEncoder::operator()(std::span<const std::string> texts,
                                                         const EncodeContext& context) const {
  const nn::Parameters all(*weights_, context.placement);
  const nn::Parameters tower = all / "text_model";
  const Weight table = tower.weight("embeddings.token_embedding.weight", {vocabulary_, tower_.width});
  const nn::Parameters embedding = tower / "embeddings.position_embedding";
  const auto positions = encoder_layer(context, embedding, [&] {
    return nn::load(embedding.weight("weight", {positions_, tower_.width}), all.device(), all.dtype());
  });

  std::vector<Tensor> states;
  std::vector<int64_t> ends;
  for (const std::string& text : texts) {
    Tokens tokens =
        prompt_tokens(tokenizer_, text, tokens_, fmt::format("{} for CLIP", tokens_), vocabulary_, *context.listener);
    ends.push_back(std::ranges::find(tokens, tokens.back()) - tokens.begin());
    tokens.resize(static_cast<size_t>(tokens_), tokenizer_.padding());
    states.push_back(nn::load_rows(table, tokens, context.placement) + positions->narrow(0, 0, tokens_));
  }

  const Tensor mask = causal_mask(tokens_, all.device());
  std::vector<Output> encoded(texts.size());
  for (int64_t index = 0; index < tower_.layers; ++index) {
    const auto layer = Layer::of(tower_, tower, index, context);
    for (size_t i = 0; i < states.size(); ++i) {
      encoded[i].hidden_states = states[i];
      states[i] = (*layer)(states[i], mask);
    }
    context.on_layer();
  }

  const nn::Parameters last = tower / "final_layer_norm";
  const auto final_norm =
      encoder_layer(context, last, [&] { return nn::LayerNorm(last, tower_.width, tower_.epsilon); });
  for (size_t i = 0; i < states.size(); ++i) encoded[i].pooled = (*final_norm)(states[i].select(1, ends[i]));
  if (projection_) {
    const nn::Parameters projection = all / "text_projection";
    const auto project = encoder_layer(context, projection, [&] {
      return nn::Linear(projection, {.in = tower_.width, .out = *projection_, .bias = false});
    });
    for (Output& text : encoded) text.pooled = (*project)(text.pooled);
  }
  weights_->require_all_taken(
      std::array<std::string_view, 2>{"text_projection.", "text_model.embeddings.position_ids"});
  return encoded;
}

}  // namespace upslope::clip
