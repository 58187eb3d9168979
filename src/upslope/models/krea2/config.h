#pragma once

#include "upslope/io/config.h"
#include "upslope/nn/positions.h"

namespace upslope::krea2 {

struct BlockSizes {
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  int64_t ffn_dim;
  float epsilon;

  int64_t width() const { return heads * head_dim; }
};

struct TextFusionConfig {
  BlockSizes sizes;
  int64_t hidden_states;  // Each token comes with this many of the text encoder's hidden states.
  int64_t layerwise_blocks;
  int64_t refiner_blocks;
};

struct TransformerConfig {
  BlockSizes sizes;
  int64_t layers;
  int64_t patch_dim;
  int64_t sinusoids;
  nn::Rope rope;
  TextFusionConfig text;

  static TransformerConfig read(const Config& config);
};

}  // namespace upslope::krea2
