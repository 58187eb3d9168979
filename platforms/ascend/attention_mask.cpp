#include "ascend/attention_mask.h"

#include "ascend/operators.h"
#include "upslope/core/copy.h"

namespace upslope::ascend {
namespace {

Band rows_of(const Band& band, int64_t first, int64_t count) {
  return {count, band.keys, std::min(band.before - first, count), std::min(band.after + first, band.keys)};
}

/// Size 1 on the leading axes that it only repeats.
Tensor without_repeats(Tensor bias) {
  for (int axis = 0; axis < 3; ++axis) {
    if (bias.stride(axis) == 0) bias = bias.narrow(axis, 0, 1);
  }
  return bias;
}

/// A key ranks 0 if it is seen, -1 if only the bias hides it, and lower outside the band. Each query is shown its
/// best keys, so no row is hidden whole.
void write_mask(const Band& band, const Tensor& bias, const Tensor& mask, const Tensor& blind) {
  Device& device = bias.device();
  Tensor ranks = temporary_like(bias);
  run(cann::aclnnClamp, bias, -1, 0, ranks);
  if (band.hides()) {
    const Tensor by_bias = std::exchange(ranks, f32_temporary(bias.shape().with(2, band.queries), bias));
    run(cann::aclnnAdd, by_bias, band.marked(-2, DType::f32, device), 1, ranks);
  }
  const Tensor best = f32_temporary(ranks.shape().with(3, 1), bias);
  run(cann::aclnnAmax, ranks, Shape{3}, true, best);
  run(cann::aclnnSub, best, ranks, 1, ranks);
  const Tensor hidden({ranks.shape(), DType::f16}, device);
  run(cann::aclnnGtScalar, ranks, 0, hidden);
  run(cann::aclnnInplaceCopy, mask, hidden);
  run(cann::aclnnMuls, best, -1, best);
  run(cann::aclnnInplaceCopy, blind, best.select(3, 0));
}

}  // namespace

Band Band::of(const op::Window& window, int64_t queries, int64_t keys) {
  return {queries, keys, window.before < 0 ? queries : std::min(window.before - window.diagonal, queries),
          window.after < 0 ? keys : std::min(window.after + window.diagonal, keys)};
}

// In rows that are longer by one, the band is the same columns of each.
Tensor Band::marked(float outside, DType dtype, Device& device) const {
  const int64_t width = queries + keys + 1;
  const Tensor room({{queries + 1, width + 1}, dtype}, device);
  fill(room, outside);
  fill(room.narrow(1, std::max<int64_t>(-before, 0), before + after + 1), 0);
  return room.strided({queries, keys}, {width, 1}, std::max<int64_t>(before, 0));
}

Sparsity::Sparsity(const Band& band, Device& device) {
  constexpr int64_t side = 2048;  // of the triangle that stands for any larger mask
  if (!band.hides()) return;
  const bool is_large = std::max(band.queries, band.keys) > side;
  const int64_t shift = is_large ? band.keys - band.queries : 0;
  const Band drawn = is_large ? Band{side, side, side, 0} : band;
  mask = Tensor({{drawn.queries, drawn.keys}, DType::u8}, device);
  run(cann::aclnnInplaceCopy, mask, drawn.marked(1, DType::f16, device));
  before = band.before + shift;
  after = band.after - shift;
  if (is_large) mode = band_from_bottom;
  if (is_large && band.before >= band.queries - 1) {
    if (after == 0) mode = causal_from_bottom;
    if (band.after == 0) mode = causal_from_top;
  }
}

std::optional<Sparsity> Sparsity::of_bias(const Band& band, const Tensor& bias) {
  constexpr int64_t most_bytes = int64_t{1} << 31;
  constexpr int64_t most_at_once = int64_t{1} << 24;  // bounds the temporaries, which are wider than the mask
  constexpr int64_t most_rows = 4096;
  const Tensor own = without_repeats(bias);
  // The operators repeat a mask over heads, or over heads and samples, and no other way.
  const Shape shape{own.size(1) > 1 ? bias.size(0) : own.size(0), own.size(1), band.queries, band.keys};
  if (shape.count() > most_bytes) return std::nullopt;

  Sparsity sparsity;
  sparsity.mask = Tensor({shape, DType::u8}, bias.device());
  sparsity.blind = f32_temporary(shape.without(3), bias);
  if (band.hides()) {
    sparsity.before = band.before;
    sparsity.after = band.after;
  }
  const int64_t step = std::clamp<int64_t>(most_at_once / shape.without(2).count(), 1, most_rows);
  for (int64_t first = 0; first < band.queries; first += step) {
    const int64_t count = std::min(step, band.queries - first);
    write_mask(rows_of(band, first, count), own.size(2) > 1 ? own.narrow(2, first, count) : own,
               sparsity.mask.narrow(2, first, count), sparsity.blind.narrow(2, first, count));
  }
  return sparsity;
}

}  // namespace upslope::ascend
