#pragma once

// Z-Image's single-stream block. Attention and the feed-forward each have an RMSNorm before and after them. adaLN only
// scales what those four norms give, so it is folded into their weights before the first step.

#include "upslope/models/mmdit/joint_block.h"
#include "upslope/models/z_image/config.h"

namespace upslope::z_image {

/// A block has this many norms: before attention, after it, before the feed-forward, and after it.
inline constexpr int64_t norms_in_block = 4;

/// Loads the weights of a block's norms as fp32 [norms_in_block, width].
Tensor load_norm_weights(const TransformerConfig& config, const nn::Parameters& block);

/// Converts a RoPE table to the form that Block takes.
Tensor rotation_for_blocks(const TransformerConfig& config, const Tensor& table, DType dtype);

class Block {
 public:
  Block(const TransformerConfig& config, const nn::Parameters& block);

  /// x is [1, tokens, width]. `norm_weights` is the result of load_norm_weights(), after any modulation.
  Tensor operator()(const Tensor& x, const Tensor& norm_weights, const Tensor& rotation, AttentionStrategy& attention,
                    const Tensor& into = {}) const;

 private:
  nn::Operand normed(const Tensor& x, const Tensor& weight) const;
  Qkv rotated_qkv(const nn::Operand& x, const Tensor& rotation) const;

  bool has_qk_norm_;
  float epsilon_;
  float epsilon_after_attention_;
  float epsilon_after_feed_forward_;
  Tensor no_shift_;
  mmdit::QkvProjection qkv_;
  nn::Linear to_out_;
  std::function<Tensor(const nn::Operand&, bool is_read)> swiglu_;
  nn::Linear down_;
};

}  // namespace upslope::z_image
