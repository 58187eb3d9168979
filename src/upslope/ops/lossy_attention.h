#pragma once

// Attention with narrower products, or over a share of the keys, or both.

#include "upslope/core/device.h"
#include "upslope/core/lossy_attributes.h"
#include "upslope/ops/quantized.h"

namespace upslope {

struct AttentionLoss {
  bool eight_bit = false;
  float kept_share = 1;  // of the blocks of keys, for each block of queries
  bool in_fp16 = false;  // for dense self-attention

  bool is_exact() const { return !eight_bit && kept_share == 1 && !in_fp16; }
};

/// What lossy_attention does of `wanted`, for self-attention over `tokens` with heads of `dim`. It leaves out a loss
/// that would gain no time on this device, and rounds the share up to whole blocks.
AttentionLoss loss_taken(const AttentionLoss& wanted, Placement placement, int64_t tokens, int64_t dim);

/// As `attention`. Only self-attention, with as many keys as queries, is ever sparse.
Tensor lossy_attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionLoss& wanted,
                       const Tensor& into = {});

/// The same in fp8, with the heads side by side: [batch, queries, heads * dim]. A last key with copies allows no loss.
Quantized attention_in_fp8(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionLoss& wanted,
                           const Fp8Place& place = {}, int64_t last_key_copies = 1);

/// The same on every device.
op::Blocks blocks_for_tokens(int64_t tokens);

/// For each block of queries, the diagonal and then the blocks whose mean key scores highest with its mean query:
/// int32 [batch, heads, query blocks, kept], in rising order.
Tensor choose_blocks(const Tensor& q, const Tensor& k, float kept_share);

}  // namespace upslope
