#pragma once

// ComfyUI says how a layer is quantised in a small JSON object: a `comfy_quant` tensor, or an entry in the header.

#include "upslope/io/formats/tensor_file.h"

namespace upslope {

struct QuantizedFormat {
  std::string_view name;
  std::string_view dtype;          // of the values
  std::string_view tiled_dtype{};  // of the scales, where they are tiled bytes
  int64_t block = 0;               // the columns that share one of those
  int64_t padding = 1;             // each side is padded to a multiple of this
};

struct QuantizationMarker {
  QuantizedFormat format;
  int64_t block;     // the side of the blocks that share a scale, or 0 where it does not say
  int64_t rotation;  // the size of ConvRot's groups, or 0
};

/// Gives each weight its entry in the header's `_quantization_metadata`.
void attach_markers(TensorFile& file, const std::string& origin);

/// An InputError names a format or an option that Upslope does not implement.
QuantizationMarker parse_marker(std::string_view json, const StoredTensor& weight);

}  // namespace upslope
