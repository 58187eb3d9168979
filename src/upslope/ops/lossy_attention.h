#pragma once

// Approximate attention: low-precision, block-sparse, or both.

#include "upslope/core/device.h"
#include "upslope/core/lossy_attributes.h"
#include "upslope/ops/quantized.h"

namespace upslope {

struct AttentionLoss {
  bool eight_bit = false;
  float kept_share = 1;  // The fraction of key blocks that each query block attends to.
  bool in_fp16 = false;  // This applies only to dense self-attention.

  bool is_exact() const { return !eight_bit && kept_share == 1 && !in_fp16; }
  bool operator==(const AttentionLoss&) const = default;
};

/// Returns the approximations in `wanted` that lossy_attention applies, for self-attention over `tokens` with heads of
/// `dim`. It omits any that save no time on this device, and rounds the share up to whole blocks.
AttentionLoss loss_taken(const AttentionLoss& wanted, Placement placement, int64_t tokens, int64_t dim);

/// Works like `attention`. Only self-attention, with as many keys as queries, can be sparse.
Tensor lossy_attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionLoss& wanted,
                       const Tensor& into = {});

/// Returns the output in fp8, as [batch, queries, heads * dim]. `last_key_copies` above 1 needs exact attention.
Quantized attention_in_fp8(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionLoss& wanted,
                           const Fp8Place& place = {}, int64_t last_key_copies = 1);

/// Returns sparse attention's block sizes, which are the same on every device.
op::Blocks blocks_for_tokens(int64_t tokens);

struct BlockChoice {
  Tensor kept;       // int32 [batch, heads, query blocks, kept], in rising order
  Tensor key_means;  // These are the means that op::SparseAttention takes.
};

/// Chooses the key blocks of each block of queries: the diagonal, and then those that would get most of its attention.
/// That is estimated by a softmax between the means of quarter blocks, since a whole block's mean hides its best keys.
BlockChoice choose_blocks(const Tensor& q, const Tensor& k, float kept_share);

}  // namespace upslope
