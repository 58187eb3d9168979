#include "upslope/nn/norm.h"

#include "upslope/core/copy.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/reduce.h"

namespace upslope::nn {
namespace {

Tensor sums_of(const Tensor& rows) {
  return rows.size(-1) == 0 ? zeros({rows.shape().with(-1, 1), DType::f32}, rows.device()) : row_sum(rows);
}

}  // namespace

Tensor GroupNorm::operator()(const Tensor& x, const Tensor& own, Communicator& group, Activation activation) const {
  const auto by_group = [&](const Tensor& channels_last) { return channels_last.unflatten(-1, {groups_, -1}); };
  const Tensor values = cast(by_group(own.flatten(0, -2)).transpose(0, 1), DType::f32).flatten(1, 2);
  const Tensor counts({{groups_, 1}, DType::f32}, x.device());
  fill(counts, static_cast<float>(values.size(1)));
  const auto mean_of = [&](const Tensor& rows) {
    const Tensor totals = concatenate(std::array{sums_of(rows), counts}, 1);
    group.all_reduce(totals).wait();
    return totals.narrow(1, 0, 1) / totals.narrow(1, 1, 1);
  };
  const Tensor mean = mean_of(values);
  const Tensor centred = values - mean;
  const Tensor scale = by_group(weight_) * rsqrt(mean_of(centred * centred) + epsilon_);
  const Tensor shift = by_group(bias_) - mean * scale;
  return cast(activate(cast(x, DType::f32) * scale.flatten(0, 1) + shift.flatten(0, 1), activation), x.dtype());
}

Tensor SharedRmsNorm::mended(const Tensor& y, const Tensor& x) const {
  if (group_ == nullptr) return y;
  const Tensor wide = cast(x, DType::f32);
  const Tensor squares = sums_of(wide * wide);
  const Tensor own = affine(squares, 1 / static_cast<float>(std::max<int64_t>(x.size(-1), 1)), epsilon_);
  group_->all_reduce(squares).wait();
  const Tensor factor = rsqrt(affine(squares, 1 / static_cast<float>(width_), epsilon_) / own);
  return cast(cast(y.reshape(x.shape()), DType::f32) * factor, y.dtype()).reshape(y.shape());
}

}  // namespace upslope::nn
