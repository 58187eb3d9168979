#include "upslope/models/encoders/qwen/text_encoder.h"

#include <algorithm>

#include "upslope/core/copy.h"
#include "upslope/core/error.h"
#include "upslope/models/encoders/qwen/vision_tower.h"
#include "upslope/models/encoders/resident_layers.h"
#include "upslope/nn/norm.h"
#include "upslope/ops/attention.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/layer_scope.h"
#include "upslope/ops/masked_attention.h"

namespace upslope::qwen {
namespace {

/// A text on its way through the language model.
struct TextState {
  Tensor x;        // [1, rows, width]
  int64_t length;  // The rows after this many are padding.
  Rope rope;
  std::vector<Range> pictures;
  Tensor bias{};  // This is absent unless the texts are padded to a given length.
};

/// Looks up a text's tokens, with each picture in the place of its token, and gives them their positions. A picture's
/// tokens share one time, and the text goes on after its longer side.
TextState embed_text(const EncoderConfig& config, const nn::Parameters& model, Tokens text,
                     std::span<const PictureTokens> pictures, const Tokens& padding) {
  const Weight table = model.weight("embed_tokens.weight", {config.vocabulary, config.width});
  text.insert(text.end(), padding.begin(), padding.end());
  std::vector<Tensor> parts;
  std::vector<Position> positions;
  std::vector<Range> places;
  int64_t next = 0;
  const auto add_text = [&](std::span<const int32_t> tokens) {
    if (!tokens.empty()) parts.push_back(nn::load_rows(table, tokens, model.placement()));
    for (size_t i = 0; i < tokens.size(); ++i, ++next) positions.push_back({next, next, next});
  };
  auto rest = text.begin();
  for (const PictureTokens& picture : pictures) {
    const auto place = std::find(rest, text.end(), picture.token);
    add_text({rest, place});
    rest = place + 1;
    parts.push_back(picture.embeddings);
    places.push_back({std::ssize(positions), picture.rows * picture.columns});
    for (int64_t i = 0; i < places.back().count; ++i) {
      positions.push_back({next, next + (i / picture.columns), next + (i % picture.columns)});
    }
    next += std::max(picture.rows, picture.columns);
  }
  add_text({rest, text.end()});
  return {concatenate(parts, 1), std::ssize(positions) - std::ssize(padding),
          Rope(positions, config.rope_axes, config.head_dim / 2, config.rope_theta, model.device()), places};
}

/// Adds the pictures' DeepStack features for this layer, if it has any, to their rows.
void add_deepstack(TextState& text, std::span<const PictureTokens> pictures, int64_t layer) {
  if (pictures.empty() || layer >= std::ssize(pictures[0].deepstack)) return;
  const Tensor features = zeros(text.x.spec(), text.x.device());
  for (size_t i = 0; i < pictures.size(); ++i) copy(pictures[i].deepstack[layer], text.pictures[i].of(features, 1));
  text.x = text.x + features;
}

/// A card's library builds an attention kernel for each new length, so texts are filled up to one of a few lengths. No
/// earlier row sees the filling.
int64_t filled_length(int64_t rows, const Device& device) {
  return device.traits().maps_weights ? rows : round_up(rows, 64);
}

/// Returns the bias that hides a text's padding from all queries, if the texts are padded.
Tensor padding_bias(const TextState& text, const EncodeOptions& options) {
  if (options.padded_length == 0) return {};
  std::vector<float> bias(static_cast<size_t>(text.length), 0);
  bias.resize(static_cast<size_t>(text.x.size(1)), -INFINITY);
  return Tensor::from_host(bias, {std::ssize(bias)}, text.x.device());
}

class DecoderLayer {
 public:
  DecoderLayer(const EncoderConfig& c, const nn::Parameters& layer)
      : head_dim_(c.head_dim),
        attention_norm_(layer / "input_layernorm", c.width, c.epsilon),
        q_(layer / "self_attn.q_proj", {.in = c.width, .out = c.heads * c.head_dim, .bias = c.qkv_bias}),
        kv_({layer / "self_attn.k_proj", layer / "self_attn.v_proj"},
            {.in = c.width, .out = c.kv_heads * c.head_dim, .bias = c.qkv_bias}),
        out_(layer / "self_attn.o_proj", {.in = c.heads * c.head_dim, .out = c.width, .bias = c.out_bias}),
        mlp_norm_(layer / "post_attention_layernorm", c.width, c.epsilon),
        mlp_(layer / "mlp", c.width, c.ffn_dim, c.activation, false) {
    if (!c.qk_norm) return;
    q_norm_.emplace(layer / "self_attn.q_norm", c.head_dim, c.epsilon);
    k_norm_.emplace(layer / "self_attn.k_norm", c.head_dim, c.epsilon);
  }

  Tensor operator()(const TextState& text) const {
    const auto heads = [&](const Tensor& x, const std::optional<nn::RmsNorm>& norm) {
      const Tensor split = x.unflatten(-1, {-1, head_dim_});
      return norm ? (*norm)(split) : split;
    };
    const op::MaskedAttention causal{1 / std::sqrt(static_cast<float>(head_dim_)), {.after = 0}};
    const Tensor normed = attention_norm_(text.x);
    const auto [k, v] = kv_(normed);
    const Tensor mixed = masked_attention(text.rope(heads(q_(normed), q_norm_)), text.rope(heads(k, k_norm_)),
                                          heads(v, {}), text.bias, causal)[0];
    const Tensor x = out_(mixed.flatten(2, 3), {.residual = text.x});
    return mlp_(mlp_norm_(x), {.residual = x});
  }

 private:
  int64_t head_dim_;
  nn::RmsNorm attention_norm_;
  nn::Linear q_;
  nn::Projections<2> kv_;
  std::optional<nn::RmsNorm> q_norm_;
  std::optional<nn::RmsNorm> k_norm_;
  nn::Linear out_;
  nn::RmsNorm mlp_norm_;
  GatedMlp mlp_;
};

/// Allocates the result of a text, less its first rows.
EncodedText result_for(const TextState& text, const EncodeOptions& options) {
  require_input(text.length > options.dropped,
                "the prompt has {} tokens with its template, and none is left once the first {} are dropped. Use the "
                "model's own tokenizer",
                text.length, options.dropped);
  const Shape shape{1, std::max(text.length, options.padded_length) - options.dropped,
                    std::ssize(options.hidden_states) * text.x.size(2)};
  EncodedText result{Tensor({shape, text.x.dtype()}, text.x.device()), {}};
  for (const Range& rows : text.pictures) {
    const int64_t first = std::max<int64_t>(rows.first - options.dropped, 0);
    result.pictures.push_back({first, std::max<int64_t>(rows.first + rows.count - options.dropped, 0) - first});
  }
  return result;
}

/// Copies each text's state to the place numbered `slot` in its result.
void keep_states(std::span<const TextState> texts, int64_t slot, int64_t dropped,
                 std::span<const EncodedText> results) {
  for (size_t i = 0; i < texts.size(); ++i) {
    const int64_t width = texts[i].x.size(2);
    const Tensor place = results[i].states.narrow(2, slot * width, width);
    copy(texts[i].x.narrow(1, dropped, place.size(1)), place);
  }
}

}  // namespace

TextEncoder::TextEncoder(const ModelFiles& files, WeightSource& weights)
    : TextEncoder(files.tokenizer("tokenizer"), files.config("text_encoder"), files.config("processor"), weights) {}

TextEncoder::TextEncoder(Tokenizer tokenizer, const Config& config, Config processor, WeightSource& weights)
    : tokenizer_(std::move(tokenizer)),
      source_(config),
      config_(EncoderConfig::read(config)),
      processor_(std::move(processor)),
      weights_(&weights) {
  require_input(tokenizer_.kind() == "Qwen",
                "{} is a {} tokenizer, but this model needs Qwen's. Name one with --tokenizer",
                tokenizer_.file().string(), tokenizer_.kind());
}

int64_t TextEncoder::layer_of(int64_t hidden_state) const {
  const int64_t index = hidden_state < 0 ? layers() + 1 + hidden_state : hidden_state;
  require_input(index >= 0 && index <= layers(),
                "{} has {} layers, but this model reads hidden state {}. Use the model's own text encoder",
                source_.origin(), layers(), hidden_state);
  return std::min(index, config_.layers);
}

int64_t TextEncoder::layers_for(std::span<const int64_t> hidden_states) const {
  int64_t depth = 0;
  for (const int64_t state : hidden_states) depth = std::max(depth, layer_of(state));
  return depth;
}

Tokens TextEncoder::tokenize(const PromptTemplate& around, std::string_view prompt, int64_t most,
                             std::string_view limit, Listener& listener) const {
  if (constexpr std::string_view turn = "<|im_start|>"; around.before.starts_with(turn) && tokenize(turn).size() > 1) {
    listener.warn(
        fmt::format("{} has no token {}, so the prompt's template is read as plain text. Put the model's "
                    "tokenizer_config.json beside it",
                    tokenizer_.file().string(), turn));
  }
  Tokens tokens = tokenize(fmt::format("{}{}{}", around.before, prompt, around.after));
  if (std::ssize(tokens) > most) {
    listener.warn(fmt::format("the prompt \"{:.30}...\" has {} tokens with its template, and is cut to {}", prompt,
                              tokens.size(), limit));
    tokens.resize(static_cast<size_t>(most));
  }
  return tokens;
}

int64_t TextEncoder::longest_prompt(const Settings& settings) const {
  int64_t longest = std::ssize(tokenize(settings.negative_prompt));
  for (const std::string& prompt : settings.prompt) longest = std::max(longest, std::ssize(tokenize(prompt)));
  return longest;
}

void TextEncoder::require_known_tokens(const Tokens& text) const {
  for (const int32_t token : text) {
    if (token >= 0 && token < config_.vocabulary) continue;
    throw InputError(
        "{} gives token {}, but the text encoder has only {}. Use the tokenizer and the encoder of one model",
        tokenizer_.file().string(), token, config_.vocabulary);
  }
}

// The tower's sizes are checked here, so that a job without pictures does not depend on them.
const VisionConfig& TextEncoder::vision() const {
  if (!config_.vision) {
    throw InputError(
        "{} has no vision tower, so the text encoder cannot see a picture. Give --text_encoder a file that has one, "
        "or put a GGUF file's mmproj file beside it",
        source_.origin());
  }
  const VisionConfig& tower = *config_.vision;
  const Config source = nested_config(source_, "vision_config");
  source.require_equal("out_hidden_size", tower.out_width, config_.width, "the language model's hidden_size");
  source.require(tower.width % (4 * tower.heads) == 0, "hidden_size", "a multiple of four times num_heads");
  source.require(tower.is_qwen3 || tower.window > 0, "window_size", "at least patch_size times spatial_merge_size");
  return tower;
}

void TextEncoder::require_places(const Tokens& text, int64_t pictures) const {
  if (pictures == 0 && !config_.vision) return;
  const VisionConfig& tower = pictures == 0 && config_.vision ? *config_.vision : vision();
  const int64_t places = std::ranges::count(text, tower.image_token);
  require_input(places <= pictures, "the prompt holds <|image_pad|>, which stands for a picture. Take it out");
  require_input(places == pictures,
                "the prompt has places for {} of its {} pictures. Check that <|image_pad|> is token {} in {}, as the "
                "text encoder's image_token_id says",
                places, pictures, tower.image_token, tokenizer_.file().string());
  // Beside pictures, Qwen3-VL's processor takes this token for a video, and Qwen2.5-VL's pipelines for text.
  require_input(pictures == 0 || !tower.is_qwen3 || std::ranges::count(text, tower.video_token) == 0,
                "the prompt holds <|video_pad|>, which stands for a video. Take it out");
}

void TextEncoder::require_all_taken(int64_t depth, bool has_pictures) const {
  std::vector<std::string> unneeded{"lm_head.", "model.norm.",
                                    has_pictures ? "visual.deepstack_merger_list." : "visual."};
  for (int64_t layer = depth; layer < config_.layers; ++layer)
    unneeded.push_back(fmt::format("model.layers.{}.", layer));
  weights_->require_all_taken(std::vector<std::string_view>(unneeded.begin(), unneeded.end()));
}

std::vector<EncodedText> TextEncoder::operator()(std::span<const Tokens> texts, const EncodeOptions& options,
                                                 const EncodeContext& context) const {
  const int64_t depth = layers_for(options.hidden_states);
  const std::span<const Picture> given = options.pictures.value_or(std::span<const Picture>());
  for (const Tokens& text : texts) {
    require(!text.empty(), "a text to encode has no tokens");
    require_known_tokens(text);
    if (options.pictures) require_places(text, std::ssize(given));
  }
  const auto [device, dtype] = context.placement;
  // A few of Qwen's activations are so large that fp16 may overflow.
  const nn::Parameters parameters(*weights_, {device, dtype == DType::f16 ? DType::f32 : dtype});
  const nn::Parameters model = parameters / "model";
  std::vector<PictureTokens> pictures;
  if (!given.empty()) {
    pictures = encode_pictures(vision(), {processor_, vision()}, parameters / "visual", given, context);
  }

  int64_t picture_rows = 0;  // the rows that the pictures add to each text
  for (const PictureTokens& picture : pictures) picture_rows += (picture.rows * picture.columns) - 1;
  std::vector<TextState> states;
  std::vector<EncodedText> results;
  for (const Tokens& text : texts) {
    const int64_t length = std::ssize(text) + picture_rows;
    const int64_t rows = std::max(length, options.padded_length);
    Tokens padding(rows - length, tokenizer_.padding());
    require_known_tokens(padding);
    padding.resize(filled_length(rows, *device) - length);
    states.push_back(embed_text(config_, model, text, pictures, padding));
    states.back().bias = padding_bias(states.back(), options);
    results.push_back(result_for(states.back(), options));
  }
  const auto keep = [&](int64_t layer) {
    for (int64_t slot = 0; slot < std::ssize(options.hidden_states); ++slot) {
      if (layer_of(options.hidden_states[slot]) == layer) keep_states(states, slot, options.dropped, results);
    }
  };

  // As in transformers, a state is kept before DeepStack's features are added to it, except the last.
  keep(0);
  for (int64_t index = 0; index < depth; ++index) {
    const LayerScope scope("block", index);
    const nn::Parameters place = model / "layers" / index;
    const auto layer = encoder_layer(context, place, [&] { return DecoderLayer(config_, place); });
    for (TextState& state : states) state.x = (*layer)(state);
    if (index + 1 < config_.layers) keep(index + 1);
    for (TextState& state : states) add_deepstack(state, pictures, index);
    context.on_layer();
  }
  if (depth == config_.layers) {
    if (options.final_norm) {
      const nn::Parameters last = model / "norm";
      const auto final_norm =
          encoder_layer(context, last, [&] { return nn::RmsNorm(last, config_.width, config_.epsilon); });
      for (TextState& state : states) state.x = (*final_norm)(state.x);
    }
    keep(depth);
  }
  require_all_taken(depth, !pictures.empty());
  return results;
}

}  // namespace upslope::qwen
