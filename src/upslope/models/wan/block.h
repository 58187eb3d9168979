#pragma once

#include <optional>

#include "upslope/models/wan/config.h"
#include "upslope/nn/linear.h"
#include "upslope/nn/norm.h"
#include "upslope/parallel/attention_strategy.h"

namespace upslope::wan {

/// The encoder hidden states that cross-attention attends to: [1, rows, width].
struct Context {
  Tensor text;
  int64_t last_row_copies;
  Tensor image;  // The image's tokens may be absent.
};

/// One block's KV cache for cross-attention: keys and values [1, rows, heads, dim], which are the same at every step.
struct KvCache {
  std::array<Tensor, 2> text;
  int64_t last_row_copies;
  std::array<Tensor, 2> image;
};

class SelfAttention {
 public:
  SelfAttention(const TransformerConfig& config, const nn::Parameters& parameters);

  Tensor operator()(const nn::Operand& x, const Tensor& rotation, AttentionStrategy& strategy,
                    const Epilogue& then) const;

 private:
  int64_t head_dim_;
  float epsilon_;
  nn::Projections<3> qkv_;
  nn::ShardedRmsNorm q_norm_;
  nn::ShardedRmsNorm k_norm_;
  nn::Linear out_;
};

class CrossAttention {
 public:
  CrossAttention(const TransformerConfig& config, const nn::Parameters& parameters);

  KvCache kv_cache_of(const Context& context) const;
  Tensor operator()(const nn::Operand& x, const KvCache& keys, const Epilogue& then) const;

 private:
  struct Source {
    Source(const TransformerConfig& config, const nn::Parameters& parameters, const std::array<const char*, 3>& names);
    nn::Linear k;
    nn::ShardedRmsNorm k_norm;
    nn::Linear v;
  };

  int64_t head_dim_;
  nn::Linear q_;
  nn::ShardedRmsNorm q_norm_;
  Source text_;
  std::optional<Source> image_;
  nn::Linear out_;
};

class Block {
 public:
  Block(const TransformerConfig& config, const nn::Parameters& parameters);

  KvCache kv_cache_of(const Context& context) const { return cross_attention_.kv_cache_of(context); }

  /// x is [groups, tokens, width], and `time` is fp32 [groups, 6, width]. The groups are consecutive parts of one
  /// sequence, each with its own timestep.
  Tensor operator()(Tensor x, const Tensor& time, const KvCache& keys, const Tensor& rotation,
                    AttentionStrategy& strategy) const;

 private:
  float epsilon_;
  bool ends_block_;  // In VACE it does not, since a hint is made from the result.
  Tensor modulation_;
  SelfAttention self_attention_;
  std::optional<nn::LayerNorm> cross_norm_;
  CrossAttention cross_attention_;
  nn::Mlp feed_forward_;
};

}  // namespace upslope::wan
