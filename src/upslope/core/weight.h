#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "upslope/core/encoding.h"
#include "upslope/core/tensor.h"
#include "upslope/core/weight_update.h"

namespace upslope {

/// Host memory that holds weights, usually a mapped file.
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

/// The scaling that some quantised formats apply besides per-row scales. op::Unpack has the formula.
struct Scaling {
  std::shared_ptr<const Weight> blocks{};   // [rows, blocks]
  int64_t rotation = 0;                     // the size of ConvRot's groups
  std::shared_ptr<const Weight> columns{};  // [1, columns]

  /// Scales one row's values, on the host.
  void apply(int64_t row, std::span<float> values) const;
};

/// The form of both factors of an 8-bit product.
struct Quantization {
  Quantization(DType codes, int64_t group = 0) : type(codes), rotation(group) {}

  DType type;        // i8 or fp8
  int64_t rotation;  // If this is not 0, int8 rows were first rotated in ConvRot's groups of this size.

  auto operator<=>(const Quantization&) const = default;
};

/// A parameter as it is stored: slices of whole rows in host memory, and the updates that LoRAs make to it. Nothing is
/// read until a device prepares it.
class Weight {
 public:
  struct Slice {
    std::span<const std::byte> bytes;
    DType dtype;  // This is u8 for packed values.
    int64_t rows;
    std::shared_ptr<const HostMemory> memory;
    Encoding encoding = Encoding::plain;
    std::vector<float> scales{};  // The scales of packed values: one for each row, or none.
    Scaling scaling{};

    /// Decodes one row, on the host.
    void read(int64_t row, std::span<float> values) const;
  };

  using Update = WeightUpdate;

  Weight(const Spec& spec, const std::byte* data, std::shared_ptr<const HostMemory> memory);
  /// Makes a weight of packed values. `scales` is empty, or has one scale for the tensor, or one for each row.
  Weight(const Shape& shape, Encoding encoding, const std::byte* data, std::shared_ptr<const HostMemory> memory,
         std::vector<float> scales = {}, Scaling scaling = {});
  /// Makes a weight that owns its values.
  Weight(const Shape& shape, std::vector<float> values);

  /// Concatenates the parts' rows, as for fused projections or the chosen rows of an embedding.
  static Weight stack(std::span<const Weight> parts);

  Weight rows(int64_t start, int64_t count) const;
  /// Returns the same weight with each row reshaped to `row_shape`.
  Weight with_row_shape(Shape row_shape) const;
  Weight with_update(Update update) const;
  /// Returns the same weight, but its pages are not evicted after an upload. Use it for a weight that is uploaded
  /// repeatedly.
  Weight staying_resident() const;

  const Shape& shape() const { return shape_; }
  const std::vector<Slice>& slices() const { return slices_; }
  const std::vector<Update>& updates() const { return updates_; }
  /// Returns whether the weight is neither packed nor updated by a LoRA. nn::Matrix loads the other weights.
  bool is_plain() const;
  /// Returns the form of the stored codes, if all rows share one that an 8-bit product can read. Updates are ignored.
  std::optional<Quantization> quantization() const;

  /// Reads the whole weight, and returns false if it has a NaN or an infinity.
  bool is_finite() const;

  /// Returns a contiguous copy of a plain weight on `device`.
  Tensor upload(Device& device, DType dtype) const;

 private:
  Weight() = default;

  Shape shape_;
  std::vector<Slice> slices_;
  std::vector<Update> updates_;
};

}  // namespace upslope
