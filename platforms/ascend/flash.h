#pragma once

// FlashAttentionScore and its Grad, on tensors that are [batch, tokens, heads, dim].

#include <array>

#include "ascend/attention_mask.h"

namespace upslope::ascend {

using Triple = std::array<Tensor, 3>;

/// The softmax's maximum and sum for each query and head, as the operators hold them.
struct Statistics {
  Statistics(const Shape& rows, Device& device);
  /// The operators weigh by exp(score - maximum) / sum, so the log-sum-exp and 1 serve as those.
  explicit Statistics(const Tensor& log_sum_exp);

  void write_log_sum_exp(const Tensor& to) const;

  Tensor peaks;
  Tensor sums;
};

/// `queries` ends in tokens, heads and dim.
bool fits_flash(const Shape& queries, int64_t keys);

/// For an output that the operators reserve.
inline Tensor unused_like(const Tensor& q) { return {{{0}, q.dtype()}, q.device()}; }

/// `log_sum_exp` may be absent.
void flash(const Triple& qkv, float scale, const Sparsity& sparsity, const Tensor& y, const Tensor& log_sum_exp);

void flash_backward(const Tensor& dy, const Triple& qkv, float scale, const Sparsity& sparsity, const Tensor& y,
                    const Tensor& log_sum_exp, const Triple& gradients);

}  // namespace upslope::ascend
