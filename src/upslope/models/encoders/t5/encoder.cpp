#include "upslope/models/encoders/t5/encoder.h"

#include <algorithm>
#include <cmath>

#include "upslope/core/copy.h"
#include "upslope/models/encoders/prompt_tokens.h"
#include "upslope/models/encoders/resident_layers.h"
#include "upslope/nn/linear.h"
#include "upslope/nn/norm.h"
#include "upslope/ops/attention.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/gather.h"
#include "upslope/ops/layer_scope.h"

namespace upslope::t5 {
namespace {

/// Returns the relative position bucket of a key's offset from its query. Half of the buckets are for later keys. Near
/// distances have a bucket each, and far ones share buckets on a log scale.
int32_t bucket_of(int64_t offset, const EncoderConfig& config) {
  const int64_t one_way = config.buckets / 2;
  const int64_t near = one_way / 2;
  int64_t bucket = std::abs(offset);
  if (bucket >= near) {
    // This is computed in fp32, since transformers' rounding decides the buckets' edges.
    const auto range =
        static_cast<float>(std::log(static_cast<double>(config.max_distance) / static_cast<double>(near)));
    const float share = std::log(static_cast<float>(bucket) / static_cast<float>(near)) / range;
    bucket = std::min(near + static_cast<int64_t>(share * static_cast<float>(one_way - near)), one_way - 1);
  }
  return static_cast<int32_t>(bucket + (offset > 0 ? one_way : 0));
}

/// Returns the relative position buckets, [tokens, tokens]. A shorter text uses the top left corner.
Tensor position_buckets(int64_t tokens, const EncoderConfig& config, Device& device) {
  std::vector<int32_t> by_offset;
  for (int64_t offset = 1 - tokens; offset < tokens; ++offset) by_offset.push_back(bucket_of(offset, config));
  std::vector<int32_t> buckets;
  for (int64_t query = 0; query < tokens; ++query) {
    const auto first = by_offset.begin() + (tokens - 1 - query);
    buckets.insert(buckets.end(), first, first + tokens);
  }
  return Tensor::from_host(buckets, {tokens, tokens}, device);
}

class Layer {
 public:
  Layer(const EncoderConfig& config, const nn::Parameters& parameters)
      : Layer(config, parameters / 0 / "SelfAttention", parameters / 1 / "DenseReluDense", parameters) {}

  // x is [1, tokens, width].
  Tensor operator()(Tensor x, const Tensor& position_bias) const {
    const auto [q, k, v] = qkv_(attention_norm_(x));
    const Tensor mixed =
        attention(by_head(q, heads_), by_head(k, heads_), by_head(v, heads_), {.scale = 1, .bias = position_bias});
    x = out_(mixed.flatten(2, 3), {.residual = x});
    const Tensor normed = ffn_norm_(x);
    return down_(gate_(normed, {.activation = Activation::gelu_tanh}) * up_(normed), {.residual = x});
  }

 private:
  Layer(const EncoderConfig& c, const nn::Parameters& attention, const nn::Parameters& ffn, const nn::Parameters& layer)
      : heads_(c.heads),
        attention_norm_(layer / 0 / "layer_norm", c.width, c.epsilon),
        qkv_({attention / "q", attention / "k", attention / "v"},
             {.in = c.width, .out = c.heads * c.head_dim, .bias = false}),
        out_(attention / "o", {.in = c.heads * c.head_dim, .out = c.width, .bias = false}),
        ffn_norm_(layer / 1 / "layer_norm", c.width, c.epsilon),
        gate_(ffn / "wi_0", {.in = c.width, .out = c.ffn_dim, .bias = false}),
        up_(ffn / "wi_1", {.in = c.width, .out = c.ffn_dim, .bias = false}),
        down_(ffn / "wo", {.in = c.ffn_dim, .out = c.width, .bias = false}) {}

  int64_t heads_;
  nn::RmsNorm attention_norm_;
  nn::Projections<3> qkv_;
  nn::Linear out_;
  nn::RmsNorm ffn_norm_;
  nn::Linear gate_;
  nn::Linear up_;
  nn::Linear down_;
};

}  // namespace

EncoderConfig EncoderConfig::read(const Config& config) {
  config.require_one_of("model_type", {R"("umt5")", R"("t5")", R"("mt5")"});
  config.require_one_of("feed_forward_proj", {R"("gated-gelu")"});
  config.require_one_of("dense_act_fn", {R"("gelu_new")", R"("gelu_pytorch_tanh")"});
  const EncoderConfig read{
      .vocabulary = config.size("vocab_size", 250112),
      .width = config.size("d_model", 512),
      .layers = config.size("num_layers", 8),
      .heads = config.size("num_heads", 6),
      .head_dim = config.size("d_kv", 64),
      .ffn_dim = config.size("d_ff", 1024),
      .buckets = config.size("relative_attention_num_buckets", 32),
      .max_distance = config.size("relative_attention_max_distance", 128),
      .epsilon = static_cast<float>(config.positive("layer_norm_epsilon", 1e-6)),
      .positions_in_every_layer = config.text("model_type", "umt5") == "umt5",
  };
  config.require(read.buckets >= 4, "relative_attention_num_buckets", "at least 4");
  config.require(read.max_distance > read.buckets / 4, "relative_attention_max_distance",
                 "over a quarter of the buckets");
  return read;
}

std::vector<Tensor> encode(const EncoderConfig& config, WeightSource& weights, std::span<const Tokens> texts,
                           const EncodeContext& context) {
  const auto [device, dtype] = context.placement;
  const nn::Parameters parameters(weights, {device, dtype == DType::f16 ? DType::f32 : dtype});  // T5 overflows fp16.
  const nn::Parameters encoder = parameters / "encoder";
  const bool only_tied_name = !parameters.has("shared.weight") && encoder.has("embed_tokens.weight");
  const Weight table = (only_tied_name ? encoder / "embed_tokens" : parameters / "shared")
                           .weight("weight", {config.vocabulary, config.width});
  std::vector<Tensor> states;
  int64_t longest = 0;
  for (const Tokens& text : texts) {
    states.push_back(nn::load_rows(table, text, parameters.placement()));
    longest = std::max(longest, std::ssize(text));
  }
  const Tensor buckets = position_buckets(longest, config, parameters.device());

  Tensor position_bias;  // The bias is [heads, longest, longest].
  for (int64_t i = 0; i < config.layers; ++i) {
    const LayerScope scope("block", i);
    const nn::Parameters block = encoder / "block" / i / "layer";
    if (i == 0 || config.positions_in_every_layer) {
      const nn::Parameters positions = block / 0 / "SelfAttention" / "relative_attention_bias";
      const auto biases = encoder_layer(context, positions,
                                        [&] { return positions.precise("weight", {config.buckets, config.heads}); });
      position_bias = contiguous(gather(*biases, buckets).permute({2, 0, 1}));
    }
    const auto layer = encoder_layer(context, block, [&] { return Layer(config, block); });
    for (Tensor& x : states) x = (*layer)(x, position_bias.narrow(1, 0, x.size(1)).narrow(2, 0, x.size(1)));
    context.on_layer();
  }

  const nn::Parameters last = encoder / "final_layer_norm";
  const auto final_norm = encoder_layer(context, last, [&] { return nn::RmsNorm(last, config.width, config.epsilon); });
  for (Tensor& x : states) x = (*final_norm)(x);
  weights.require_all_taken(std::array<std::string_view, 3>{"decoder.", "lm_head.", "encoder.embed_tokens."});
  return states;
}

std::vector<Tensor> TextEncoder::operator()(std::span<const std::string> texts, int64_t rows, Padding padding,
                                            const EncodeContext& context) const {
  std::vector<Tokens> tokens;
  for (const std::string& text : texts) {
    tokens.push_back(prompt_tokens(tokenizer, text, rows, fmt::format("--max_sequence_length {}", rows),
                                   config.vocabulary, *context.listener));
    if (padding == Padding::attended) tokens.back().resize(static_cast<size_t>(rows), tokenizer.padding());
  }
  return encode(config, *weights, tokens, context);
}

}  // namespace upslope::t5
