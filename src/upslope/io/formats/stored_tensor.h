#pragma once

#include <map>
#include <string>
#include <string_view>

#include "upslope/core/weight.h"

namespace upslope {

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

  /// Seen `as` a shape of as many values. It stays in its file, unless it is strided or its blocks straddle rows.
  /// An InputError where it is empty or not floating.
  Weight weight(const Shape& as) const;
  Weight weight() const { return weight(shape.rank() == 0 ? Shape{1} : shape); }

  /// Reads all of it, in row-major order.
  std::vector<float> values() const;
};

using StoredTensors = std::map<std::string, StoredTensor>;

/// The block of a type that Upslope can size, or {0, 0}.
BlockSize block_of(std::string_view dtype);

/// A name from a file as a message quotes it: escaped, and cut short.
std::string quote(std::string_view name);

}  // namespace upslope
