#pragma once

#include <memory>
#include <span>
#include <vector>

#include "upslope/core/tensor.h"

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

/// A parameter as it is stored: runs of whole rows in host memory. Nothing is read until a device prepares it.
class Weight {
 public:
  struct Slice {
    std::span<const std::byte> bytes;
    DType dtype;
    int64_t rows;
    std::shared_ptr<const HostMemory> memory;
  };

  Weight(const Spec& spec, const std::byte* data, std::shared_ptr<const HostMemory> memory);

  /// The rows of each part in turn: fused projections, or chosen rows of an embedding.
  static Weight stack(std::span<const Weight> parts);

  Weight rows(int64_t start, int64_t count) const;
  /// The same rows, each seen as `row_shape`.
  Weight with_row_shape(Shape row_shape) const;

  const Shape& shape() const { return shape_; }
  const std::vector<Slice>& slices() const { return slices_; }

  /// Reads all of it, in search of a NaN or an infinity.
  bool is_finite() const;

  /// A contiguous copy on `device`.
  Tensor upload(Device& device, DType dtype) const;

 private:
  Shape shape_;
  std::vector<Slice> slices_;
};

}  // namespace upslope
