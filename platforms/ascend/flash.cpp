#include "ascend/flash.h"

#include "ascend/operators.h"
#include "upslope/core/copy.h"

namespace upslope::ascend {

Statistics::Statistics(const Shape& rows, Device& device) {
  constexpr int64_t lanes = 8;  // each number comes this many times
  Shape shape = rows;
  shape.push_back(lanes);
  peaks = Tensor({shape, DType::f32}, device);
  sums = temporary_like(peaks);
}

Statistics::Statistics(const Tensor& log_sum_exp) : Statistics(log_sum_exp.shape(), log_sum_exp.device()) {
  copy(log_sum_exp.unsqueeze(-1), peaks);
  fill(sums, 1);
}

void Statistics::write_log_sum_exp(const Tensor& to) const {
  const Tensor logs = temporary_like(to);
  run(cann::aclnnLog, sums.select(-1, 0), logs);
  run(cann::aclnnAdd, peaks.select(-1, 0), logs, 1, to);
}

bool fits_flash(const Shape& queries, int64_t keys) {
  constexpr int64_t most_tokens = 1'000'000;
  const int dim = queries.rank() - 1;
  return queries[dim] <= 512 && queries[dim - 1] <= 256 && std::max(queries[dim - 2], keys) <= most_tokens;
}

void flash(const Triple& qkv, float scale, const Sparsity& sparsity, const Tensor& y, const Tensor& log_sum_exp) {
  const auto& [q, k, v] = qkv;
  const Statistics statistics({q.size(0), q.size(2), q.size(1)}, q.device());
  run(cann::aclnnFlashAttentionScore, contiguous(q), contiguous(k), contiguous(v), /*bias*/ {}, /*dropout*/ {},
      /*padding*/ {}, sparsity.mask, /*prefix*/ {}, scale, /*kept share*/ 1, sparsity.before, sparsity.after, q.size(2),
      "BSND", /*precision*/ 0, sparsity.mode, statistics.peaks, statistics.sums, unused_like(q), y);
  if (log_sum_exp) statistics.write_log_sum_exp(log_sum_exp);
}

void flash_backward(const Tensor& dy, const Triple& qkv, float scale, const Sparsity& sparsity, const Tensor& y,
                    const Tensor& log_sum_exp, const Triple& gradients) {
  const auto& [q, k, v] = qkv;
  const Statistics statistics(log_sum_exp);
  run(cann::aclnnFlashAttentionScoreGrad, contiguous(q), contiguous(k), contiguous(v), contiguous(dy), /*bias*/ {},
      /*dropout*/ {}, /*padding*/ {}, sparsity.mask, statistics.peaks, statistics.sums, /*softmax*/ {}, contiguous(y),
      /*prefix*/ {}, scale, /*kept share*/ 1, sparsity.before, sparsity.after, q.size(2), "BSND", /*precision*/ 0,
      sparsity.mode, gradients[0], gradients[1], gradients[2], unused_like(q));
}

}  // namespace upslope::ascend
