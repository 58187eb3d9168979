#pragma once

#include <functional>
#include <span>
#include <vector>

#include "upslope/io/config.h"
#include "upslope/io/text/tokenizer.h"
#include "upslope/nn/parameters.h"

namespace upslope::t5 {

/// The defaults are umT5-XXL's.
struct EncoderConfig {
  int64_t vocabulary = 256384;
  int64_t width = 4096;
  int64_t layers = 24;
  int64_t heads = 64;
  int64_t head_dim = 64;
  int64_t ffn_dim = 10240;
  int64_t buckets = 32;
  int64_t max_distance = 128;
  float epsilon = 1e-6F;
  bool positions_in_every_layer = true;  // umT5; T5 shares the first layer's

  static EncoderConfig read(const Config& config);
};

/// The starts of the names in a T5 checkpoint that encoding has no need of.
inline constexpr std::array<std::string_view, 3> unneeded_weights{"decoder.", "lm_head.", "encoder.embed_tokens."};

/// The last hidden state [1, tokens, width] of each text. No text is padded, so none needs a mask.
///
/// The encoder outweighs the rest of a small model and runs once, so each layer is on the device only while the texts
/// pass through it. `on_layer` is told how many are done.
std::vector<Tensor> encode(const EncoderConfig& config, const nn::Parameters& parameters, std::span<const Tokens> texts,
                           const std::function<void(int64_t)>& on_layer = nullptr);

}  // namespace upslope::t5
