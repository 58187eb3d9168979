#pragma once

#include <map>
#include <string>
#include <string_view>

#include "upslope/core/weight.h"

namespace upslope {

class StoredScaling;

/// A tensor where a file holds it. Its reader has checked that all of it lies inside the file.
struct StoredTensor {
  std::string dtype;  // as safetensors or GGUF spells it
  Shape shape;
  const std::byte* data = nullptr;
  Shape strides{};  // none where it is row-major
  std::string name{};
  std::string file{};
  std::shared_ptr<const HostMemory> memory{};
  std::shared_ptr<const StoredTensor> scale{};  // one factor, or one for each row
  std::shared_ptr<const StoredScaling> scaling{};
  std::string marker{};  // its entry in the header's _quantization_metadata, until join_scales reads it
  int64_t padding = 1;   // its format may have padded each side to a multiple of this

  /// Seen `as` a shape of as many values. It stays in its file, unless it is strided or its blocks straddle rows.
  /// An InputError where it is empty or not floating.
  Weight weight(const Shape& as) const;
  Weight weight() const { return weight(shape.rank() == 0 ? Shape{1} : shape); }

  /// Reads all of it, in row-major order.
  std::vector<float> values() const;

  /// One of this name and file that holds other values, in fp32.
  StoredTensor with_values(const Shape& new_shape, std::vector<float> new_values) const;
};

using StoredTensors = std::map<std::string, StoredTensor>;

/// The block of a type that Upslope can size, or {0, 0}.
BlockSize block_of(std::string_view dtype);

/// GGUF's types of block that Upslope reads, for a message.
std::string gguf_block_types();

/// `name`, and then each shorter one that drops its first levels. A level that is a number is no prefix.
std::vector<std::string> without_prefixes(const std::string& name);

/// A name from a file as a message quotes it: escaped, and cut short.
std::string quote(std::string_view name);

}  // namespace upslope
