#pragma once

#include <span>
#include <vector>

#include "upslope/models/model.h"

namespace upslope::t5 {

struct EncoderConfig {
  int64_t vocabulary;
  int64_t width;
  int64_t layers;
  int64_t heads;
  int64_t head_dim;
  int64_t ffn_dim;
  int64_t buckets;
  int64_t max_distance;
  float epsilon;
  bool positions_in_every_layer;  // Each umT5 layer has its own position bias, while T5 shares the first layer's.

  static EncoderConfig read(const Config& config);
};

/// T5-XXL's sizes, for random_model().
inline constexpr std::string_view xxl_config = R"({"model_type": "t5", "vocab_size": 32128, "d_model": 4096,
  "d_ff": 10240, "num_heads": 64, "num_layers": 24})";

/// Returns the last hidden state [1, tokens, width] of each text, with no attention mask.
std::vector<Tensor> encode(const EncoderConfig& config, WeightSource& weights, std::span<const Tokens> texts,
                           const EncodeContext& context);

/// T5 or umT5, with its tokenizer.
struct TextEncoder {
  enum class Padding : uint8_t { none, attended };

  Tokenizer tokenizer;
  EncoderConfig config;
  WeightSource* weights;

  /// Encodes each text, truncated to `rows` tokens. Padding::attended also pads it to that length.
  std::vector<Tensor> operator()(std::span<const std::string> texts, int64_t rows, Padding padding,
                                 const EncodeContext& context) const;
};

}  // namespace upslope::t5
