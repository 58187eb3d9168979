#pragma once

#include "upslope/models/krea2/layers.h"
#include "upslope/nn/blocks.h"

namespace upslope::krea2 {

/// Makes the transformer's text tokens from several of the text encoder's hidden states. Layerwise blocks attend across
/// each token's states, a learned sum merges those, and refiner blocks attend across the tokens.
class TextFusion {
 public:
  TextFusion(const TransformerConfig& config, const nn::Parameters& transformer, nn::BlockOffloader& offloader);

  /// Takes [1, tokens, hidden states * their width] with no padding, and returns [1, tokens, the transformer's width].
  Tensor operator()(const Tensor& states) const;

 private:
  class Block {
   public:
    Block(const BlockSizes& sizes, const nn::Parameters& parameters);

    /// The rows of x [1, rows, width] are a batch of sequences of this `length`.
    Tensor operator()(const Tensor& x, int64_t length) const;

   private:
    float epsilon_;
    Tensor attention_norm_;
    GatedAttention attention_;
    Tensor ffn_norm_;
    nn::GatedMlp ffn_;
  };

  TextFusionConfig config_;
  DType dtype_;
  nn::Blocks<Block> layerwise_blocks_;
  nn::Linear projector_;
  nn::Blocks<Block> refiner_blocks_;
  Tensor norm_;
  nn::Mlp projection_;
};

}  // namespace upslope::krea2
