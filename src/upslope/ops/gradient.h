#pragma once

#include <vector>

#include "upslope/ops/region.h"

namespace upslope {

/// Accumulates the gradient of one storage from those of its views. Only a view's sizes, strides and offset are read.
///
/// To avoid passes over memory, the gradients of disjoint regions, such as a projection's q, k and v or a sequence's
/// text and image, are kept as they come. They are copied together only if a view needs more than one of them,
/// and they were not computed in place.
class Gradient {
 public:
  /// `sums` is an optional fp32 accumulator, as in Tape::watch.
  explicit Gradient(const Tensor& x, const Tensor& sums = {});

  void add(const Tensor& view, const Tensor& gradient);
  /// These implement BackwardContext's methods of the same names.
  Tensor place(const Tensor& view);
  Tensor take(const Tensor& view);
  Tensor sums(const Tensor& view) const { return has_external_sums_ ? at(view) : Tensor(); }

  /// Returns the view's gradient, or an absent tensor if none has been added.
  Tensor of(const Tensor& view);
  /// Works like of(), and the result has the view's own layout.
  Tensor laid_out_like(const Tensor& view);
  /// Returns a copy of the view's gradient and zeroes it, since the values that were overwritten there had no effect.
  Tensor cut(const Tensor& view);
  void clear();

  /// Notes that the forward pass reads or writes the view. Returns whether it is the first to use any of that memory.
  bool note_use(const Tensor& view);

  size_t first_reader = SIZE_MAX;  // The index of the first tape entry that reads this storage.

 private:
  struct Piece {
    Region region;
    Tensor matrix;   // [rows, length], with contiguous rows
    bool is_placed;  // The matrix lies in values_. Any other must not be written.

    /// Returns the gradient of a view that the region contains.
    Tensor at(const Tensor& view) const;
  };

  std::vector<Piece>::iterator piece_at(const Region& region);
  bool has_none_of(const Region& region) const;
  bool is_placed_throughout(const Region& region) const;
  bool add_piece(const Tensor& view, const Tensor& gradient);
  void join_pieces();
  bool is_joined() const { return values_ && pieces_.empty(); }
  Tensor at(const Tensor& view) const;
  Tensor matrix_at(const Region& region) const;

  Device* device_;
  DType dtype_;
  int64_t extent_;
  Tensor values_;  // While there are pieces, only the placed ones are initialised.
  bool has_external_sums_;
  std::vector<Piece> pieces_;
  std::vector<Region> used_;
};

}  // namespace upslope
