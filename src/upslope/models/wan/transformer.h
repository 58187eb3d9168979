#pragma once

#include <functional>
#include <span>
#include <vector>

#include "upslope/models/wan/block.h"

namespace upslope::wan {

/// Wan's diffusion transformer. It predicts the velocity of fp32 latents [batch, channels, frames, height, width].
class Transformer {
 public:
  using Text = std::vector<TextKeys>;  // for each block

  struct Time {
    Tensor embedding;   // fp32 [batch, 1, width]
    Tensor modulation;  // fp32 [batch, 6, width]
  };

  struct Positions {
    Shape grid;  // of patches: [frames, height, width]
    Tensor rotation;
  };

  /// All that a pass takes beside the latents. None of it depends on them, so it is computed ahead of the steps.
  struct Conditions {
    const Text* text;
    const Time* time;
    const Positions* positions;
    AttentionStrategy* attention;
  };

  /// `on_block` is told how many blocks are loaded.
  Transformer(const TransformerConfig& config, const nn::Parameters& parameters,
              const std::function<void(int64_t)>& on_block = nullptr);

  /// `encoded` is [batch, tokens, text_dim], and counts as filled up with zeros to `rows` tokens.
  Text text(const Tensor& encoded, int64_t rows) const;
  std::vector<Time> times(std::span<const float> timesteps) const;
  Positions positions(const Shape& latents) const;

  int64_t depth() const { return std::ssize(blocks_); }
  Tensor embed(const Tensor& latents, const Conditions& given) const;
  Tensor block(int64_t index, Tensor x, const Conditions& given) const;
  Tensor head(const Tensor& x, const Conditions& given) const;

 private:
  TransformerConfig config_;
  Placement placement_;
  nn::Linear patch_embedding_;
  nn::Mlp text_embedding_;
  nn::Mlp time_embedding_;
  nn::Linear time_modulation_;
  std::vector<Block> blocks_;
  Tensor head_modulation_;
  nn::Linear head_;
};

}  // namespace upslope::wan
