// Block-sparse attention, the selection of its blocks, and mindiesd's attention in fp16.

#include <cmath>

#include "ascend/kernels.h"
#include "ascend/operators.h"
#include "upslope/core/copy.h"
#include "upslope/core/lossy_attributes.h"

namespace upslope::ascend {
namespace {

bool fits_block_sparse(DType dtype, int64_t dim, op::Blocks blocks) {
  return is_installed(cann::aclnnBlockSparseAttention) && dtype != DType::f32 && (dim == 64 || dim == 128) &&
         blocks.keys % 128 == 0;
}

// Without BlockSparseAttention, each block of queries gets a copy of its keys and values. At the chips' published rates
// the copy takes longer than the attention, so that form is offered only for large blocks and small shares.
bool offers_lossy_attention(const op::OffersLossyAttention& question) {
  if (question.eight_bit) return false;
  return fits_block_sparse(question.dtype, question.dim, question.blocks) ||
         (question.blocks.queries >= 256 && question.kept_share < 0.36F);
}

// MindIE-SD itself leaves shorter sequences to FlashAttentionScore.
bool offers_fp16_attention(const op::OffersFp16Attention& question) {
  return question.dtype != DType::f32 && question.dim == 128 && question.tokens >= 4000 && !is_950() &&
         is_installed(cann::aclnnLaserAttention) && is_installed(cann::aclnnLaPreprocess);
}

/// Returns a [rows, columns] matrix in which row i has `value` in the `run` columns from i * run on, and zeros
/// elsewhere. The buffer's rows are longer than the view's by `run`, so one rectangle in the buffer fills all of those.
Tensor block_diagonal(int64_t rows, int64_t columns, int64_t run, float value, DType dtype, Device& device) {
  const Tensor buffer = zeros({{rows, columns + run}, dtype}, device);
  fill(buffer.narrow(1, 0, run), value);
  return buffer.strided({rows, columns}, {columns, 1}, 0);
}

// Averages each block of tokens. ReduceSum would first cast all of x to fp32, so a matmul with ones is used where it
// can.
void pool_tokens(const op::PoolTokens& op, const Tensor& x, const Tensor& y) {
  const int64_t blocks = y.size(2);
  const int64_t whole = x.size(1) / op.block;
  const bool multiplies = x.dtype() != DType::f32 && has_mixed_dtype_matmul();
  const Tensor ones = multiplies ? block_diagonal(blocks, x.size(1), op.block, 1, x.dtype(), x.device()) : Tensor();
  const Tensor sums = f32_temporary({blocks, x.size(2) * x.size(3)}, x);
  for (int64_t i = 0; i < x.size(0); ++i) {
    const Tensor rows = x.select(0, i).flatten(1, 2);
    if (ones) run(cann::aclnnMm, ones, rows, sums, cann::keep_dtype);
    for (const auto& [first, count, size] :
         {std::array{int64_t{0}, whole, op.block}, {whole, blocks - whole, x.size(1) % op.block}}) {
      if (count == 0) continue;
      const Tensor part = sums.narrow(0, first, count);
      const Tensor tokens = rows.narrow(0, first * op.block, count * size).unflatten(0, {count, size});
      if (!ones) run(cann::aclnnReduceSum, tokens, Shape{1}, false, cann::f32, part);
      run(cann::aclnnMuls, part, 1 / static_cast<float>(size), part);
    }
    copy(sums.unflatten(1, {x.size(2), -1}).transpose(0, 1), y.select(0, i));
  }
}

/// The scores, with infinity added for the blocks that are always kept.
Tensor priorities_of(const op::KeepBlocks& op, const Tensor& scores) {
  const int64_t diagonal = op.blocks.queries / op.blocks.keys;
  const Tensor forced = block_diagonal(scores.size(2), scores.size(3), diagonal, INFINITY, DType::f32, scores.device());
  if (op.tokens % op.blocks.keys != 0) fill(forced.select(1, scores.size(3) - 1), INFINITY);
  Tensor priorities = temporary_like(scores);
  run(cann::aclnnAdd, scores, forced, 1, priorities);
  return priorities;
}

/// Returns the sorted rows of an fp32 x, and the int32 indices that the values came from.
std::array<Tensor, 2> sort_rows(const Tensor& x, bool descending) {
  const Tensor sorted = temporary_like(x);
  const Tensor indices({x.shape().with(-1, 2 * x.size(-1)), DType::i32}, x.device());
  run(cann::aclnnSort, x, /*stable*/ true, /*axis*/ -1, descending, sorted, AsInt64{indices});
  return {sorted, indices.unflatten(-1, {-1, 2}).select(-1, 0)};
}

// The indices are sorted as floats, because CANN sorts integers on the slow AI CPU.
void keep_blocks(const op::KeepBlocks& op, const Tensor& scores, const Tensor& kept) {
  const Tensor best({kept.shape(), DType::f32}, kept.device());
  run(cann::aclnnInplaceCopy, best, sort_rows(priorities_of(op, scores), true)[1].narrow(3, 0, op.kept));
  run(cann::aclnnInplaceCopy, kept, sort_rows(best, false)[0]);
}

/// Returns fp32 [batch, heads, query blocks, key blocks], which is 1 where a block is kept and else 0.
Tensor kept_mask(const Tensor& kept, int64_t key_blocks) {
  Tensor chosen = zeros({kept.shape().with(3, key_blocks), DType::f32}, kept.device());
  run(cann::aclnnInplaceScatterValue, chosen, 3, kept, 1, /*replace*/ 0);
  return chosen;
}

void skipped_blocks(const op::SkippedBlocks& op, const Tensor& kept, const Tensor& skipped) {
  run(cann::aclnnInplaceCopy, skipped,
      sort_rows(kept_mask(kept, op.key_blocks), false)[1].narrow(3, 0, skipped.size(3)));
}

// Samples run one at a time in the TND layout, which needs no copy. Only the 950 accepts a batch as BSND.
bool kept_attention(const op::KeptAttention& op, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& kept,
                    const Tensor& y, const Tensor& log_sum_exp) {
  if (!fits_block_sparse(q.dtype(), q.size(3), op.blocks)) return false;
  const int64_t tokens = y.size(1);
  const Tensor chosen = kept_mask(kept, divide_up(tokens, op.blocks.keys));
  const Tensor mask({chosen.shape(), DType::i8}, y.device());
  run(cann::aclnnInplaceCopy, mask, chosen);
  const Tensor totals = f32_temporary(y.shape().with(3, 1), y);
  const int64_t precision = is_950() ? 4 : 0;  // innerPrecise: the 950 has only a mixed mode; the others use fp32
  for (int64_t i = 0; i < y.size(0); ++i) {
    const auto own = [&](const Tensor& x) { return contiguous(x.select(0, i)); };
    run(cann::aclnnBlockSparseAttention, own(q), own(k), own(v), mask.narrow(0, i, 1), /*mask of tokens*/ {},
        Shape{op.blocks.queries, op.blocks.keys}, Shape{tokens}, Shape{tokens}, /*pages*/ {}, "TND", "TND", y.size(2),
        /*kind of mask*/ 0, op.scale, precision, /*page size*/ 0, INT32_MAX, INT32_MAX, /*log-sum-exp*/ 1,
        y.select(0, i), totals.select(0, i));
  }
  copy(totals.select(3, 0).transpose(1, 2), log_sum_exp);
  return true;
}

/// Returns fp32 [batch, heads, padded tokens, head size].
Tensor laser_attention(float scale, const std::array<Tensor, 3>& qkv) {
  constexpr int64_t multiple = 256;
  const Tensor& q = qkv[0];
  const Shape padded{q.size(0), q.size(2), round_up(q.size(1), multiple), q.size(3)};
  const auto in_fp16 = [&] { return Tensor({padded, DType::f16}, q.device()); };
  const std::array narrow{in_fp16(), in_fp16(), in_fp16()};
  run(cann::aclnnLaPreprocess, contiguous(q), contiguous(qkv[1]), contiguous(qkv[2]), multiple, narrow[0], narrow[1],
      narrow[2]);
  Tensor wide = f32_temporary(padded, q);
  const int64_t padding = padded[2] - q.size(1);  // the operator reads this from its pre_tokens argument
  run(cann::aclnnLaserAttention, narrow[0], narrow[1], narrow[2], /*mask*/ {}, /*ALiBi*/ {}, /*dropout*/ {}, scale,
      q.size(2), "BNSD", /*kept share*/ 1, padding == 0 ? INT32_MAX : padding, /*tokens after*/ 1, /*precise*/ true,
      f32_temporary(padded.without(3), q), wide);
  return wide;
}

bool lossy_attention(const op::LossyAttention& op, const Tensor& q, const Tensor& k, const Tensor& v,
                     const Tensor& /*least*/, const Tensor& y, const Tensor& /*scales*/) {
  if (op.gives_fp8 || k.shape() != q.shape() || op.last_key_copies != 1) return false;
  if (!op.in_fp16 || !offers_fp16_attention({q.dtype(), q.size(1), q.size(3)})) return false;
  copy(cast(laser_attention(op.scale, {q, k, v}), y.dtype()).narrow(2, 0, y.size(1)).transpose(1, 2), y);
  return true;
}

}  // namespace

void add_lossy_attention_kernels(KernelTable& table) {
  table.add(offers_fp16_attention);
  table.add(lossy_attention);
  if (!is_installed(cann::aclnnSort)) return;
  table.add(offers_lossy_attention);
  table.add(pool_tokens);
  table.add(keep_blocks);
  table.add(skipped_blocks);
  table.add(kept_attention);
}

}  // namespace upslope::ascend
