#include "upslope/nn/matrix.h"

#include <algorithm>
#include <map>

#include "upslope/core/copy.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/gather.h"
#include "upslope/ops/linear.h"
#include "upslope/ops/unpack.h"

namespace upslope::nn {
namespace {

Shape as_matrix(const Shape& shape) { return {shape[0], shape.without(0).count()}; }

}  // namespace

Matrix::Matrix(const Weight& weight, Placement placement) : spec_{as_matrix(weight.shape()), placement.dtype} {
  Device& device = *placement.device;
  if (weight.is_plain()) {
    runs_.push_back({device.prepare(weight.with_row_shape({spec_.shape[1]}), WeightUse::matrix, spec_.dtype)});
    return;
  }
  for (const Weight::Slice& slice : weight.slices()) add_rows(slice, device);
  add_updates(weight, device);

  const bool is_packed = std::ranges::any_of(runs_, [](const Rows& run) { return run.encoding != Encoding::plain; });
  if (is_packed || device.traits().maps_weights) return;
  runs_ = {{values()}};
  up_ = down_ = delta_ = {};
  sequential_updates_.clear();
}

void Matrix::add_rows(const Weight::Slice& slice, Device& device) {
  const Shape shape{slice.rows, static_cast<int64_t>(slice.bytes.size() / slice.rows / size_of(slice.dtype))};
  const Weight stored({shape, slice.dtype}, slice.bytes.data(), slice.memory);
  Rows run{device.prepare(stored, WeightUse::matrix, slice.encoding == Encoding::plain ? spec_.dtype : DType::u8),
           slice.encoding};
  const Scaling& scaling = slice.scaling;
  if (!slice.scales.empty()) run.row_scales = Tensor::from_host(slice.scales, {slice.rows}, device);
  if (scaling.blocks) run.block_scales = std::make_shared<Matrix>(*scaling.blocks, Placement{&device, DType::f32});
  run.rotation = scaling.rotation;
  if (scaling.columns) run.column_scales = load(*scaling.columns, device, DType::f32).select(0, 0);
  runs_.push_back(std::move(run));
}

// The LoRAs are concatenated along their rank, so that merging all of them takes one matmul and one rounding.
void Matrix::add_updates(const Weight& weight, Device& device) {
  const auto is_plain = [](const Weight::Update& update) {
    return update.kind == Weight::Update::Kind::plain && !update.magnitudes.values;
  };
  if (!std::ranges::all_of(weight.updates(), is_plain)) {
    for (const Weight::Update& update : weight.updates()) sequential_updates_.emplace_back(update, device);
    return;
  }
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

Tensor Matrix::unpacked(DType dtype) const {
  Tensor whole({spec_.shape, dtype}, runs_[0].stored.device());
  int64_t start = 0;
  for (const Rows& run : runs_) {
    const Tensor place = whole.narrow(0, start, run.stored.size(0));
    start += run.stored.size(0);
    if (run.encoding == Encoding::plain) {
      copy(run.stored, place);
      continue;
    }
    const Tensor block_scales = run.block_scales ? cast(run.block_scales->values(), DType::f32) : Tensor();
    unpack({run.stored, run.encoding, run.row_scales, block_scales, run.rotation, run.column_scales}, place);
  }
  return whole;
}

Tensor Matrix::values() const {
  if (!sequential_updates_.empty()) {
    const Tensor wide = unpacked(DType::f32);
    for (const LoadedUpdate& update : sequential_updates_) update.apply(wide);
    return cast(wide, spec_.dtype);
  }
  Tensor whole = runs_.size() == 1 && runs_[0].encoding == Encoding::plain ? runs_[0].stored : unpacked(spec_.dtype);
  if (delta_) whole = cast(whole, spec_.dtype) + delta_;
  return up_ ? linear(up_, down_, {}, {.residual = cast(whole, spec_.dtype)}) : whole;
}

bool Matrix::is_whole() const {
  return runs_.size() == 1 && runs_[0].encoding == Encoding::plain && !up_ && !delta_ && sequential_updates_.empty();
}

size_t Matrix::bytes() const {
  size_t total = 0;
  for (const Rows& run : runs_) total += run.stored.bytes() + (run.block_scales ? run.block_scales->bytes() : 0);
  return total;
}

Tensor load(const Weight& weight, Device& device, DType dtype) {
  if (weight.is_plain()) return weight.upload(device, dtype);
  return cast(Matrix(weight, {&device, DType::f32}).values(), dtype).reshape(weight.shape());
}

// Most of a padded text is one token, so each row is uploaded only once.
Tensor load_rows(const Weight& table, std::span<const int32_t> rows, Placement placement) {
  const Weight resident = table.staying_resident();  // The next prompt has many of the same tokens.
  std::map<int32_t, int32_t> place_of;
  std::vector<Weight> chosen;
  std::vector<int32_t> places;
  for (const int32_t row : rows) {
    const auto [entry, is_new] = place_of.try_emplace(row, static_cast<int32_t>(chosen.size()));
    if (is_new) chosen.push_back(resident.rows(row, 1));
    places.push_back(entry->second);
  }
  Device& device = *placement.device;
  return gather(load(Weight::stack(chosen), device, placement.dtype),
                Tensor::from_host(places, {1, std::ssize(places)}, device));
}

}  // namespace upslope::nn
