#pragma once

// The layers that the text fusion and the main blocks share.

#include "upslope/models/krea2/config.h"
#include "upslope/nn/linear.h"

namespace upslope::krea2 {

/// Loads an RMS norm's weight, which is stored minus 1.
Tensor norm_weight(const nn::Parameters& norm, int64_t width);

nn::GatedMlp feed_forward(const BlockSizes& sizes, const nn::Parameters& ffn);

/// Grouped-query attention with a QK norm, and a sigmoid gate on its output (Qiu et al. 2025). Tensor parallelism
/// splits it by whole groups, each of which is a key head and its query heads.
class GatedAttention {
 public:
  /// Computes attention itself, with as many key heads as query heads.
  using Attend = std::function<Tensor(const Qkv& qkv)>;

  GatedAttention(const BlockSizes& sizes, const nn::Parameters& attention);

  /// x is [1, tokens, width]. `rotation` may be absent.
  Tensor operator()(const nn::Operand& x, const Tensor& rotation, const Attend& attend, const Epilogue& epilogue) const;

 private:
  /// Returns keys or values as [1, tokens, heads, dim], with each head repeated for the query heads of its group.
  Tensor repeat_kv(const Tensor& x) const;

  BlockSizes sizes_;
  int64_t group_size_;
  Range kv_channels_;
  Range channels_;
  nn::Projections<2> q_and_gate_;
  nn::Projections<2> kv_;
  Tensor q_norm_;
  Tensor k_norm_;
  nn::Linear out_;
};

}  // namespace upslope::krea2
