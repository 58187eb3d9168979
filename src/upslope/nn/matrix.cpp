#include "upslope/nn/matrix.h"

#include <algorithm>
#include <map>

#include "upslope/core/copy.h"
#include "upslope/nn/factor_cache.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/gather.h"
#include "upslope/ops/linear.h"
#include "upslope/ops/unpack.h"

namespace upslope::nn {
namespace {

Shape as_matrix(const Shape& shape) { return {shape[0], shape.without(0).count()}; }

/// Returns a slice's bytes as a plain matrix of its own type.
Weight stored_rows(const Weight::Slice& slice) {
  const Shape shape{slice.rows, static_cast<int64_t>(slice.bytes.size() / slice.rows / size_of(slice.dtype))};
  return {{shape, slice.dtype}, slice.bytes.data(), slice.memory};
}

bool has_spec(const Tensor& x, const Spec& spec) { return x && x.shape() == spec.shape && x.dtype() == spec.dtype; }

/// Loads LoRAs' factors for a matrix of this placement, through a cache if there is one.
struct Factors {
  Placement placement;
  FactorCache* cache;

  Tensor matrix_of(const Weight& factor, DType dtype) const {
    const Tensor values =
        cache != nullptr ? cache->load(factor, {placement.device, dtype}) : load(factor, *placement.device, dtype);
    return values.reshape(as_matrix(factor.shape()));
  }

  // Scaling computes in fp32, so a factor that is stored in the matrix's type needs no conversion.
  Tensor scaled_up(const Weight::Update& update) const {
    const DType stored = update.up->slices()[0].dtype;
    const Tensor up = matrix_of(*update.up, stored == placement.dtype ? stored : DType::f32);
    return update.factor == 1 ? up : update.factor * up;
  }

  /// Returns the updates' `up` factors side by side, each in its own of `rows`.
  Tensor joined_ups(std::span<const Weight::Update> updates, int64_t rows) const {
    if (updates.size() == 1 && updates[0].row_count() == rows) return cast(scaled_up(updates[0]), placement.dtype);
    int64_t width = 0;
    for (const Weight::Update& update : updates) width += as_matrix(update.up->shape())[1];
    Tensor joined = zeros({{rows, width}, placement.dtype}, *placement.device);
    int64_t start = 0;
    for (const Weight::Update& update : updates) {
      const Tensor up = scaled_up(update);
      copy(up, joined.narrow(0, update.first_row, up.size(0)).narrow(1, start, up.size(1)));
      start += up.size(1);
    }
    return joined;
  }
};

}  // namespace

Swap overwrite(const Tensor& old, const Tensor& fresh) {
  if (!old && !fresh) return Swap::in_place;
  if (!old || !has_spec(fresh, old.spec())) return Swap::refused;
  if (old.owner() && old.device().traits().maps_weights) return Swap::refused;  // It may be a view of a file.
  if (!old.shares_storage(fresh)) copy(fresh, old);
  return Swap::in_place;
}

Matrix Matrix::pristine(const Weight& weight, Placement placement) {
  Matrix made;
  made.spec_ = {as_matrix(weight.shape()), placement.dtype};
  const std::vector<Weight::Slice>& slices = weight.slices();
  if (std::ranges::any_of(slices, [](const Weight::Slice& slice) { return slice.encoding != Encoding::plain; })) {
    for (const Weight::Slice& slice : slices) made.add_rows(slice, *placement.device);
    return made;
  }
  std::vector<Weight> parts;
  std::ranges::transform(slices, std::back_inserter(parts), stored_rows);
  made.runs_.push_back({placement.device->prepare(Weight::stack(parts), WeightUse::matrix, placement.dtype)});
  return made;
}

Matrix Matrix::without_updates() const {
  Matrix made;
  made.spec_ = spec_;
  made.runs_ = runs_;
  return made;
}

Matrix Matrix::with_updates(const Weight& weight, const Tensor& into, FactorCache* factors) const {
  Matrix made = *this;
  if (weight.updates().empty()) return made;
  made.add_updates(weight, factors);
  if (!is_whole() || device().traits().maps_weights) return made;
  return Matrix(made.merged(has_spec(into, spec_) ? into : Tensor()));
}

// A mapped file cannot be written, and a device that maps weights has no graphs.
Swap Matrix::overwrite(const Matrix& fresh) {
  if (!device().traits().maps_weights && (is_whole() || fresh.is_whole())) {
    return is_whole() && fresh.is_whole() ? nn::overwrite(values(), fresh.values()) : Swap::refused;
  }
  *this = fresh;
  return Swap::moved;
}

void Matrix::add_rows(const Weight::Slice& slice, Device& device) {
  Rows run{device.prepare(stored_rows(slice), WeightUse::matrix,
                          slice.encoding == Encoding::plain ? spec_.dtype : DType::u8),
           slice.encoding};
  const Scaling& scaling = slice.scaling;
  if (!slice.scales.empty()) run.row_scales = Tensor::from_host(slice.scales, {slice.rows}, device);
  if (scaling.blocks) run.block_scales = std::make_shared<Matrix>(*scaling.blocks, Placement{&device, DType::f32});
  run.rotation = scaling.rotation;
  if (scaling.columns) run.column_scales = load(*scaling.columns, device, DType::f32).select(0, 0);
  runs_.push_back(std::move(run));
}

// The LoRAs are concatenated along their rank, so that merging all of them takes one matmul and one rounding.
void Matrix::add_updates(const Weight& weight, FactorCache* factors) {
  const auto is_plain = [](const Weight::Update& update) {
    return update.kind == Weight::Update::Kind::plain && !update.magnitudes.values;
  };
  if (!std::ranges::all_of(weight.updates(), is_plain)) {
    for (const Weight::Update& update : weight.updates()) sequential_updates_.emplace_back(update, device());
    return;
  }
  const Factors loaded{{&device(), spec_.dtype}, factors};
  std::vector<Weight::Update> low_rank;
  std::vector<Tensor> downs;
  for (const Weight::Update& update : weight.updates()) {
    if (update.down) {
      low_rank.push_back(update);
      downs.push_back(loaded.matrix_of(*update.down, spec_.dtype));
    } else {
      const Tensor difference = loaded.joined_ups({&update, 1}, spec_.shape[0]);
      delta_ = delta_ ? delta_ + difference : difference;
    }
  }
  if (downs.empty()) return;
  up_ = loaded.joined_ups(low_rank, spec_.shape[0]);
  down_ = (downs.size() == 1 ? downs[0] : concatenate(downs, 0)).transpose(0, 1);
}

Tensor Matrix::unpacked(DType dtype) const {
  Tensor whole({spec_.shape, dtype}, device());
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

Tensor Matrix::merged(const Tensor& into) const {
  if (!sequential_updates_.empty()) {
    const Tensor wide = unpacked(DType::f32);
    for (const LoadedUpdate& update : sequential_updates_) update.apply(wide);
    return cast(wide, spec_.dtype);
  }
  Tensor whole = runs_.size() == 1 && runs_[0].encoding == Encoding::plain ? runs_[0].stored : unpacked(spec_.dtype);
  if (delta_) whole = cast(whole, spec_.dtype) + delta_;
  return up_ ? linear(up_, down_, {}, {.residual = cast(whole, spec_.dtype), .into = into}) : whole;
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
