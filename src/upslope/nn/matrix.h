#pragma once

#include <vector>

#include "upslope/core/device.h"
#include "upslope/nn/loaded_update.h"

namespace upslope::nn {

class FactorCache;

/// How a loaded layer or model took other LoRAs. A worse outcome compares greater.
enum class Swap : uint8_t {
  in_place,  // Every tensor kept its address, so a captured graph stays valid.
  moved,     // Some tensors are new, such as factors that are merged at each use.
  refused,   // It must be loaded again, and may not be used until then.
};

/// Copies `fresh` over `old`, unless they differ in shape or type. Both may be absent.
Swap overwrite(const Tensor& old, const Tensor& fresh);

/// A weight on a device, viewed as [rows, columns]. Packed rows stay packed, and are dequantised at each use. LoRAs are
/// merged once if that takes no more memory, and otherwise at each use too.
class Matrix {
 public:
  Matrix() = default;
  Matrix(const Weight& weight, Placement placement) : Matrix(pristine(weight, placement).with_updates(weight)) {}
  explicit Matrix(const Tensor& values) : spec_(values.spec()), runs_{{values}} {}

  /// Loads the weight as it is stored, without its updates.
  static Matrix pristine(const Weight& weight, Placement placement);
  /// Returns this matrix without the updates that it merges at each use. The two share their rows.
  Matrix without_updates() const;
  /// Returns this pristine matrix with the updates of `weight`, and changes nothing of it. A result that is merged at
  /// once may be written to `into`, if that has its shape and type.
  Matrix with_updates(const Weight& weight, const Tensor& into = {}, FactorCache* factors = nullptr) const;
  /// Takes the values of `fresh`, in this matrix's own storage if a card has merged both.
  Swap overwrite(const Matrix& fresh);

  /// Returns floating-point values. On a device that maps weights, they may not have the placement's type.
  Tensor values() const { return merged({}); }
  /// Returns whether values() returns the stored tensor without computing anything.
  bool is_whole() const;
  /// Returns the size of the stored values and block scales, without the updates.
  size_t bytes() const;

 private:
  struct Rows {
    Tensor stored;
    Encoding encoding = Encoding::plain;
    Tensor row_scales{};
    std::shared_ptr<const Matrix> block_scales{};  // These scales may themselves be packed.
    int64_t rotation = 0;
    Tensor column_scales{};
  };

  void add_rows(const Weight::Slice& slice, Device& device);
  Device& device() const { return runs_[0].stored.device(); }
  void add_updates(const Weight& weight, FactorCache* factors);
  Tensor merged(const Tensor& into) const;
  /// Returns a new tensor of the dequantised values, without any update.
  Tensor unpacked(DType dtype) const;

  Spec spec_{};
  std::vector<Rows> runs_;
  Tensor up_;     // [rows, the sum of the LoRAs' ranks]
  Tensor down_;   // [columns, the sum of the LoRAs' ranks]
  Tensor delta_;  // The sum of the full-rank updates.
  /// If any update is a LoHa, a LoKr or a DoRA, this holds all of them instead, to be applied in order.
  std::vector<LoadedUpdate> sequential_updates_;
};

/// Loads the values of any weight, including a packed or updated one.
Tensor load(const Weight& weight, Device& device, DType dtype);

/// Looks up an embedding, and returns [1, rows, width]. Only the named rows of `table` are read from its file.
Tensor load_rows(const Weight& table, std::span<const int32_t> rows, Placement placement);

}  // namespace upslope::nn
