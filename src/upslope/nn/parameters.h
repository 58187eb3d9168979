#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "upslope/core/communicator.h"
#include "upslope/core/device.h"
#include "upslope/io/weight_source.h"
#include "upslope/nn/trainable_weight_provider.h"
#include "upslope/parallel/range.h"

namespace upslope::nn {

class LoraSwapper;
class Matrix;

/// What a layer is built from: a prefix among a model's weight names, and the device and type to load the weights in.
class Parameters {
 public:
  Parameters(WeightSource& source, Placement placement) : source_(&source), placement_(placement) {}

  /// Appends to the prefix: `parameters / "blocks" / 3`.
  Parameters operator/(std::string_view name) const;
  Parameters operator/(int64_t index) const { return *this / std::to_string(index); }
  /// Returns a copy for the layer that is these `rows` of a fused one, which is stored with `all` outputs.
  Parameters slice(Range rows, int64_t all) const;
  /// Returns a copy for a layer that computes in another type.
  Parameters in(DType dtype) const;
  /// Returns a copy for an offloaded layer, which is loaded again for each use.
  Parameters streamed() const;
  /// Returns a copy for layers that are sharded across a tensor-parallel group.
  Parameters sharded_across(Communicator& group) const;
  /// Returns a copy for layers whose matmuls are quantised to this 8-bit type, or are not quantised if it is empty.
  Parameters quantized(std::optional<DType> type) const;
  /// Returns a copy for linear layers that dequantise a packed weight once, and keep its values.
  Parameters unpacked() const;
  /// Returns a copy for linear layers, norms and tables that are to be trained. They are not sharded.
  Parameters trainable(TrainableWeightProvider& provider) const;
  /// Returns a copy for layers whose LoRAs may be swapped later.
  Parameters swappable(LoraSwapper& swapper) const;

  const WeightSource& source() const { return *source_; }
  const std::string& prefix() const { return prefix_; }
  Placement placement() const { return placement_; }
  Device& device() const { return *placement_.device; }
  DType dtype() const { return placement_.dtype; }
  std::optional<DType> quantized_type() const { return quantized_; }
  /// Returns the size of ConvRot's groups in most of the model's matrices, or 0 if they are not rotated.
  int64_t stored_rotation() const { return source_->quantization().value_or(DType::i8).rotation; }
  bool is_streamed() const { return is_streamed_; }
  bool unpacks() const { return unpacks_; }
  /// Returns the tensor-parallel group, or null if this rank has whole layers.
  Communicator* group() const { return group_; }
  /// Returns null for an offloaded layer too, which reads the current LoRAs whenever it is loaded.
  LoraSwapper* swapper() const { return is_streamed_ ? nullptr : swapper_; }
  /// Returns this rank's share of a layer's channels, which are split at multiples of `grain`.
  Range share(int64_t width, int64_t grain) const;

  /// Returns the bytes of weights that stay loaded in the layers built from this object, or from any copy of it.
  size_t kept_bytes() const { return *kept_bytes_; }
  void count_kept(size_t bytes) const;

  std::string full_name(std::string_view name) const { return prefix_ + std::string(name); }
  bool has(std::string_view name) const { return source_->has(full_name(name)); }
  Weight weight(std::string_view name, const Shape& shape) const;
  /// Loads a linear layer's matrix.
  Matrix matrix(const Weight& weight) const;
  /// Loads a weight for any other use.
  Tensor prepare(const Weight& weight, WeightUse use) const;
  /// Loads a norm's weight or a table, in fp32.
  Tensor precise(std::string_view name, const Shape& shape) const;

  bool is_trainable() const { return provider_ != nullptr; }
  /// These two return absent tensors, unless a TrainableWeightProvider supplies them.
  Tensor trainable_weight(std::string_view name, const Shape& shape, DType dtype) const;
  Adapter adapter(const Shape& matrix) const;

 private:
  WeightSource* source_;
  Placement placement_;
  std::string prefix_;
  Range rows_;
  int64_t stored_rows_ = 0;  // This is 0 unless the layer is a slice.
  bool is_streamed_ = false;
  bool unpacks_ = false;
  Communicator* group_ = nullptr;
  LoraSwapper* swapper_ = nullptr;
  TrainableWeightProvider* provider_ = nullptr;
  std::optional<DType> quantized_;
  std::shared_ptr<size_t> kept_bytes_ = std::make_shared<size_t>(0);
};

}  // namespace upslope::nn
