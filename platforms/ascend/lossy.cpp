// int8 products, and the choice of blocks for sparse attention, which then runs composed.

#include <cmath>

#include "ascend/kernels.h"
#include "ascend/operators.h"
#include "upslope/core/copy.h"
#include "upslope/core/lossy_attributes.h"

namespace upslope::ascend {
namespace {

// Neither operator takes or gives fp32.
bool offers_quantized(const op::OffersQuantized& question) {
  return question.type == DType::i8 && question.dtype != DType::f32;
}

void quantize(const op::Quantize& /*op*/, const Tensor& x, const Tensor& values, const Tensor& scales) {
  run(cann::aclnnDynamicQuant, as_rows(x), /*smoothing*/ {}, as_rows(values), scales.flatten(0, -1));
}

void quantized_linear(const op::QuantizedLinear& op, const Tensor& x, const Tensor& x_scales, const Tensor& weight,
                      const Tensor& weight_scales, const Tensor& bias, const Tensor& gate, const Tensor& residual,
                      const Tensor& /*y_scales*/, const Tensor& y) {
  const auto as_vector = [](const Tensor& scales) { return contiguous(scales).flatten(0, -1); };
  const Tensor offsets = contiguous(bias && bias.dtype() != y.dtype() ? cast(bias, DType::f32) : bias);
  with_epilogue(op.activation, gate, residual, y, [&](const Tensor& product) {
    run(cann::aclnnQuantMatmulV4, as_rows(contiguous(x)), contiguous(weight), as_vector(weight_scales),
        /*zero points*/ {}, as_vector(x_scales), offsets, /*transpose x*/ false, /*and the weight*/ true, product);
  });
}

// Each block of queries gets a copy of its keys and values. By the chips' stated rates that takes longer than the
// attention over them, so only large blocks and small shares can gain.
bool offers_lossy_attention(const op::OffersLossyAttention& question) {
  return !question.eight_bit && question.blocks.queries >= 256 && question.kept_share < 0.36F;
}

/// The scores, with infinity for the blocks that are always kept.
Tensor priorities_of(const op::KeepBlocks& op, const Tensor& scores) {
  const int64_t rows = scores.size(2);
  const int64_t diagonal = op.blocks.queries / op.blocks.keys;
  const int64_t width = rows * diagonal;
  // Seen in rows that are longer by the diagonal's width, the diagonal is the first columns.
  const Tensor room({{scores.size(0), scores.size(1), rows * (width + diagonal)}, DType::f32}, scores.device());
  Tensor priorities = room.narrow(2, 0, rows * width).unflatten(2, {rows, width}).narrow(3, 0, scores.size(3));
  copy(scores, priorities);
  fill(room.unflatten(2, {rows, -1}).narrow(3, 0, diagonal), INFINITY);
  if (op.tokens % op.blocks.keys != 0) fill(priorities.select(3, scores.size(3) - 1), INFINITY);
  return priorities;
}

/// Gives the sorted rows of an fp32 x, and the int32 places that their values came from.
std::array<Tensor, 2> sort_rows(const Tensor& x, bool descending) {
  const Tensor sorted = temporary_like(x);
  const Tensor places({x.shape().with(-1, 2 * x.size(-1)), DType::i32}, x.device());
  run(cann::aclnnSort, x, /*stable*/ true, /*axis*/ -1, descending, sorted, Longs{places});
  return {sorted, places.unflatten(-1, {-1, 2}).select(-1, 0)};
}

// Integers would be sorted on the chip's slow control cores.
void keep_blocks(const op::KeepBlocks& op, const Tensor& scores, const Tensor& kept) {
  const Tensor best({kept.shape(), DType::f32}, kept.device());
  run(cann::aclnnInplaceCopy, best, sort_rows(priorities_of(op, scores), true)[1].narrow(3, 0, op.kept));
  run(cann::aclnnInplaceCopy, kept, sort_rows(best, false)[0]);
}

}  // namespace

void add_lossy_kernels(KernelTable& table) {
  if (is_installed(cann::aclnnDynamicQuant) && is_installed(cann::aclnnQuantMatmulV4)) {
    table.add(offers_quantized);
    table.add(quantize);
    table.add(quantized_linear);
  }
  if (is_installed(cann::aclnnSort)) {
    table.add(offers_lossy_attention);
    table.add(keep_blocks);
  }
}

}  // namespace upslope::ascend
