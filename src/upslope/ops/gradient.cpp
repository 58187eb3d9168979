#include "upslope/ops/gradient.h"

#include <algorithm>

#include "upslope/core/copy.h"
#include "upslope/core/device.h"
#include "upslope/core/error.h"
#include "upslope/core/strided_layout.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/reduce.h"
#include "upslope/ops/sums.h"

namespace upslope {
namespace {

/// Sums the gradient over the view's broadcast axes, and gives both tensors size 1 there.
void sum_broadcast_axes(Tensor& view, Tensor& gradient) {
  for (int axis = 0; axis < view.rank(); ++axis) {
    Shape folded = view.shape();
    Shape around{1, 1, 1};
    int end = axis;
    for (; end < view.rank() && (view.stride(end) == 0 || view.size(end) == 1); ++end) folded[end] = 1;
    if (folded == view.shape()) continue;
    for (int i = 0; i < view.rank(); ++i) around[(i >= axis ? 1 : 0) + (i >= end ? 1 : 0)] *= view.size(i);
    const Tensor runs = gradient.reshape(around);
    gradient = (around[2] == 1 ? row_sum(cast(runs, DType::f32).select(2, 0)) : column_sum(runs)).reshape(folded);
    view = view.strided(folded, view.strides(), view.offset());
  }
}

bool have_same_layout(const Tensor& a, const Tensor& b) {
  const StridedLayout<2> layout({a, b});
  return layout.strides[0] == layout.strides[1];
}

}  // namespace

Gradient::Gradient(const Tensor& x, const Tensor& sums)
    : device_(&x.device()), dtype_(x.dtype()), extent_(x.extent()), values_(sums), has_external_sums_(sums) {
  require(is_floating(dtype_), "watch: the tensor is {}, but must be floating", dtype_);
  if (!sums) return;
  require(sums.dtype() == DType::f32 && sums.shape() == x.shape() && &sums.device() == device_,
          "watch: the sums are {} {} on {}, but must be fp32 {} on {}", sums.dtype(), sums.shape(),
          sums.device().name(), x.shape(), device_->name());
  require(sums.is_contiguous() && x.is_contiguous() && x.count() == extent_,
          "watch: a weight {} and its sums must be contiguous, and the weight all of its storage", x.shape());
}

Tensor Gradient::Piece::at(const Tensor& view) const {
  const auto moved = [&](int64_t elements) {
    return region.rows == 1 ? elements : (elements / region.pitch * matrix.stride(0)) + (elements % region.pitch);
  };
  Shape strides = view.strides();
  for (int axis = 0; axis < view.rank(); ++axis) strides[axis] = moved(strides[axis]);
  return matrix.strided(view.shape(), strides, matrix.offset() + moved(view.offset() - region.offset));
}

Tensor Gradient::at(const Tensor& view) const {
  return values_.strided(view.shape(), view.strides(), values_.offset() + view.offset());
}

Tensor Gradient::matrix_at(const Region& region) const {
  return values_.strided({region.rows, region.length}, {region.pitch, 1}, values_.offset() + region.offset);
}

std::vector<Gradient::Piece>::iterator Gradient::piece_at(const Region& region) {
  return std::ranges::find(pieces_, region, &Piece::region);
}

bool Gradient::has_none_of(const Region& region) const {
  return !is_joined() &&
         std::ranges::all_of(pieces_, [&](const Piece& piece) { return piece.region.is_apart_from(region); });
}

// Pieces never overlap, so it is enough to count their elements.
bool Gradient::is_placed_throughout(const Region& region) const {
  if (region.rows != 1) return false;
  int64_t placed = 0;
  for (const auto& [own, matrix, is_placed] : pieces_) {
    if (is_placed) placed += own.count_before(region.offset + region.length) - own.count_before(region.offset);
  }
  return placed == region.length;
}

bool Gradient::note_use(const Tensor& view) {
  if (view.count() == 0) return true;
  const Region region = Region::around(view);
  if (std::ranges::any_of(used_, [&](const Region& used) { return used.contains(region); })) return false;
  const bool is_first = std::ranges::all_of(used_, [&](const Region& used) { return used.is_apart_from(region); });
  used_.push_back(region);
  return is_first;
}

Tensor Gradient::place(const Tensor& view) {
  const std::optional<Region> region = view.count() > 0 ? Region::of(view) : std::nullopt;
  if (!region || !has_none_of(*region)) return {};
  if (!values_) values_ = Tensor({{extent_}, dtype_}, *device_);
  pieces_.push_back({*region, matrix_at(*region), true});
  return at(view);
}

void Gradient::join_pieces() {
  int64_t covered = 0;
  for (const Piece& piece : pieces_) covered += piece.region.count();
  const bool has_gaps = covered < extent_;
  if (has_gaps || !values_) values_ = Tensor({{extent_}, dtype_}, *device_);
  if (has_gaps) fill(values_, 0);
  for (const Piece& piece : std::exchange(pieces_, {})) {
    if (has_gaps || !piece.is_placed) copy(piece.matrix, matrix_at(piece.region));
  }
}

/// Returns false if the view overlaps a piece in part.
bool Gradient::add_piece(const Tensor& view, const Tensor& gradient) {
  const std::optional<Region> region = Region::of(view);
  if (!region) return false;
  const auto same = piece_at(*region);
  if (same == pieces_.end() && !has_none_of(*region)) return false;
  Tensor matrix = cast(in_memory_order(view, gradient), dtype_).reshape({region->rows, region->length});
  if (matrix.stride(1) != 1 || matrix.stride(0) < region->length) matrix = contiguous(matrix);
  if (same == pieces_.end()) {
    pieces_.push_back({*region, matrix, false});
  } else if (same->is_placed) {
    add_to(same->matrix, matrix);
  } else {
    same->matrix = same->matrix + matrix;
  }
  return true;
}

void Gradient::add(const Tensor& view, const Tensor& gradient) {
  if (view.count() == 0) return;
  Tensor part = view;
  Tensor more = gradient;
  sum_broadcast_axes(part, more);
  if (!is_joined()) {
    if (add_piece(part, more)) return;
    join_pieces();
  }
  add_to(at(part), more);
}

Tensor Gradient::take(const Tensor& view) {
  const std::optional<Region> region = view.count() > 0 && !has_external_sums_ ? Region::of(view) : std::nullopt;
  if (!region) return {};
  Tensor taken;
  if (is_joined() && region->count() == extent_) {
    taken = at(view);
    clear();
  } else if (const auto piece = piece_at(*region); piece != pieces_.end() && !piece->is_placed) {
    taken = piece->at(view);
    pieces_.erase(piece);
  }
  return taken;
}

Tensor Gradient::of(const Tensor& view) {
  if (is_joined()) return at(view);
  if (view.count() == 0 || has_none_of(Region::around(view))) return {};
  if (const std::optional<Region> region = Region::of(view)) {
    const auto piece = std::ranges::find_if(pieces_, [&](const Piece& one) { return one.region.contains(*region); });
    if (piece != pieces_.end()) return piece->at(view);
    if (is_placed_throughout(*region)) return at(view);
  }
  join_pieces();
  return at(view);
}

Tensor Gradient::laid_out_like(const Tensor& view) {
  Tensor found = of(view);
  if (!found || have_same_layout(view, found)) return found;
  join_pieces();
  return at(view);
}

Tensor Gradient::cut(const Tensor& view) {
  if (has_none_of(Region::around(view))) return {};
  if (!is_joined()) join_pieces();
  Tensor part(view.spec(), *device_);
  copy(at(view), part);
  fill(at(view), 0);
  return part;
}

void Gradient::clear() {
  if (!has_external_sums_) values_ = {};
  pieces_.clear();
}

}  // namespace upslope
