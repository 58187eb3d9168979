#pragma once

#include <memory>
#include <span>
#include <vector>

#include "upslope/core/encoding.h"
#include "upslope/core/tensor.h"
#include "upslope/core/weight_update.h"

namespace upslope {

/// Host memory that holds weights: a mapped file, as a rule.
class HostMemory {
 public:
  virtual ~HostMemory() = default;
  /// Says that these bytes have been copied elsewhere, and need not stay resident.
  virtual void evict(std::span<const std::byte> /*bytes*/) const {}
};

/// What a weight is for, which decides the form that a platform gives it.
enum class WeightUse : uint8_t {
  matrix,       // [out, in]
  convolution,  // stored as [out, in, t, h, w], and prepared as [out, t, h, w, in]
  bias,
  precise,  // norm weights and tables: always fp32
};

/// What some formats do to packed values, beside scaling their rows. op::Unpack has the formula.
struct Scaling {
  std::shared_ptr<const Weight> blocks{};   // [rows, blocks]
  int64_t rotation = 0;                     // the size of ConvRot's groups
  std::shared_ptr<const Weight> columns{};  // [1, all of a row]

  /// On the host.
  void apply(int64_t row, std::span<float> values) const;
};

/// A parameter as it is stored: runs of whole rows in host memory, and the updates that LoRAs make to it. Nothing is
/// read until a device prepares it.
class Weight {
 public:
  struct Slice {
    std::span<const std::byte> bytes;
    DType dtype;  // u8 where it is packed
    int64_t rows;
    std::shared_ptr<const HostMemory> memory;
    Encoding encoding = Encoding::plain;
    std::vector<float> scales{};  // of packed values: one for each row, or none
    Scaling scaling{};

    /// The values of one row, on the host.
    void read(int64_t row, std::span<float> values) const;
  };

  using Update = WeightUpdate;

  Weight(const Spec& spec, const std::byte* data, std::shared_ptr<const HostMemory> memory);
  /// Packed values, times `scales`: none, one, or one for each row.
  Weight(const Shape& shape, Encoding encoding, const std::byte* data, std::shared_ptr<const HostMemory> memory,
         std::vector<float> scales = {}, Scaling scaling = {});
  /// Values that no file holds.
  Weight(const Shape& shape, std::vector<float> values);

  /// The rows of each part in turn: fused projections, or chosen rows of an embedding.
  static Weight stack(std::span<const Weight> parts);

  Weight rows(int64_t start, int64_t count) const;
  /// The same rows, each seen as `row_shape`.
  Weight with_row_shape(Shape row_shape) const;
  Weight with_update(Update update) const;
  /// The same, for a weight that is uploaded again and again, so that its pages are not evicted.
  Weight staying_resident() const;

  const Shape& shape() const { return shape_; }
  const std::vector<Slice>& slices() const { return slices_; }
  const std::vector<Update>& updates() const { return updates_; }
  /// Whether it is neither packed nor updated. nn::Matrix loads the others.
  bool is_plain() const;

  /// Reads all of it, in search of a NaN or an infinity.
  bool is_finite() const;

  /// A contiguous copy of a plain weight on `device`.
  Tensor upload(Device& device, DType dtype) const;

 private:
  Weight() = default;

  Shape shape_;
  std::vector<Slice> slices_;
  std::vector<Update> updates_;
};

}  // namespace upslope
