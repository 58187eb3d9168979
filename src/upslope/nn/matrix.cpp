#include "upslope/nn/matrix.h"

#include <algorithm>

#include "upslope/core/copy.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/linear.h"
#include "upslope/ops/unpack.h"

namespace upslope::nn {
namespace {

Shape as_matrix(const Shape& shape) { return {shape[0], shape.without(0).count()}; }

}  // namespace

Matrix::Matrix(const Weight& weight, Placement placement) : spec_{as_matrix(weight.shape()), placement.dtype} {
  Device& device = *placement.device;
  const auto add_run = [&](const Weight& rows, DType dtype, Encoding encoding, const std::vector<float>& scales) {
    runs_.push_back({device.prepare(rows, WeightUse::matrix, dtype), encoding,
                     scales.empty() ? Tensor() : Tensor::from_host(scales, {std::ssize(scales)}, device)});
  };
  if (weight.is_plain()) {
    add_run(weight.with_row_shape({spec_.shape[1]}), spec_.dtype, Encoding::plain, {});
    return;
  }
  for (const Weight::Slice& slice : weight.slices()) {
    const Shape stored{slice.rows, static_cast<int64_t>(slice.bytes.size() / slice.rows / size_of(slice.dtype))};
    add_run({{stored, slice.dtype}, slice.bytes.data(), slice.memory},
            slice.encoding == Encoding::plain ? spec_.dtype : DType::u8, slice.encoding, slice.scales);
  }
  add_updates(weight, device);

  const bool is_packed = std::ranges::any_of(runs_, [](const Rows& run) { return run.encoding != Encoding::plain; });
  if (is_packed || device.traits().maps_weights) return;
  runs_ = {{values(), Encoding::plain, {}}};
  up_ = down_ = delta_ = {};
}

// Side by side, all updates are one product and one rounding.
void Matrix::add_updates(const Weight& weight, Device& device) {
  std::vector<Tensor> ups;
  std::vector<Tensor> downs;
  for (const Weight::Update& update : weight.updates()) {
    const Shape shape = as_matrix(update.up->shape());
    const Tensor up = zeros({shape.with(0, spec_.shape[0]), spec_.dtype}, device);
    copy(update.factor * load(*update.up, device, DType::f32).reshape(shape), up.narrow(0, update.first_row, shape[0]));
    if (update.down) {
      ups.push_back(up);
      downs.push_back(load(*update.down, device, spec_.dtype).reshape({shape[1], spec_.shape[1]}).transpose(0, 1));
    } else {
      delta_ = delta_ ? delta_ + up : up;
    }
  }
  if (ups.empty()) return;
  up_ = concatenate(ups, 1);
  down_ = concatenate(downs, 1);
}

Tensor Matrix::values() const {
  Tensor whole = runs_[0].stored;
  if (runs_.size() > 1 || runs_[0].encoding != Encoding::plain) {
    whole = Tensor(spec_, whole.device());
    int64_t start = 0;
    for (const Rows& run : runs_) {
      const Tensor place = whole.narrow(0, start, run.stored.size(0));
      run.encoding == Encoding::plain ? copy(run.stored, place) : unpack(run.stored, run.encoding, run.scales, place);
      start += run.stored.size(0);
    }
  }
  if (delta_) whole = cast(whole, spec_.dtype) + delta_;
  return up_ ? linear(up_, down_, {}, {.residual = cast(whole, spec_.dtype)}) : whole;
}

size_t Matrix::bytes() const {
  size_t total = 0;
  for (const Rows& run : runs_) total += run.stored.bytes();
  return total;
}

Tensor load(const Weight& weight, Device& device, DType dtype) {
  if (weight.is_plain()) return weight.upload(device, dtype);
  return cast(Matrix(weight, {&device, DType::f32}).values(), dtype).reshape(weight.shape());
}

Tensor load_rows(const Weight& table, std::span<const int32_t> rows, Placement placement) {
  std::vector<Weight> chosen;
  chosen.reserve(rows.size());
  for (const int32_t row : rows) chosen.push_back(table.rows(row, 1));
  return load(Weight::stack(chosen), *placement.device, placement.dtype).unsqueeze(0);
}

}  // namespace upslope::nn
