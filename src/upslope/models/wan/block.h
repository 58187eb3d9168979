#pragma once

#include <optional>

#include "upslope/models/wan/config.h"
#include "upslope/nn/linear.h"
#include "upslope/nn/norm.h"
#include "upslope/parallel/attention_strategy.h"

namespace upslope::wan {

/// One block's view of a prompt. It is the same at every step.
struct TextKeys {
  Tensor k;  // [batch, rows, heads, dim]
  Tensor v;
  int64_t last_row_copies;
};

class SelfAttention {
 public:
  SelfAttention(const TransformerConfig& config, const nn::Parameters& parameters);

  Tensor operator()(const Tensor& x, const Tensor& rotation, AttentionStrategy& strategy, const Epilogue& then) const;

 private:
  int64_t heads_;
  float epsilon_;
  nn::Projections<3> qkv_;
  Tensor q_norm_;
  Tensor k_norm_;
  nn::Linear out_;
};

class CrossAttention {
 public:
  CrossAttention(const TransformerConfig& config, const nn::Parameters& parameters);

  TextKeys keys_of(const Tensor& text, int64_t last_row_copies) const;
  Tensor operator()(const Tensor& x, const TextKeys& text, const Epilogue& then) const;

 private:
  int64_t heads_;
  nn::Linear q_;
  nn::Linear k_;
  nn::Linear v_;
  nn::RmsNorm q_norm_;
  nn::RmsNorm k_norm_;
  nn::Linear out_;
};

class Block {
 public:
  Block(const TransformerConfig& config, const nn::Parameters& parameters);

  TextKeys keys_of(const Tensor& text, int64_t last_row_copies) const {
    return cross_attention_.keys_of(text, last_row_copies);
  }

  /// x: [batch, tokens, width]; time: fp32 [batch, 6, width]
  Tensor operator()(Tensor x, const Tensor& time, const TextKeys& text, const Tensor& rotation,
                    AttentionStrategy& strategy) const;

 private:
  float epsilon_;
  Tensor modulation_;
  SelfAttention self_attention_;
  std::optional<nn::LayerNorm> cross_norm_;
  CrossAttention cross_attention_;
  nn::Mlp feed_forward_;
};

}  // namespace upslope::wan
