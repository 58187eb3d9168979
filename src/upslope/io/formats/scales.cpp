#include "upslope/io/formats/scales.h"

#include "upslope/core/error.h"

namespace upslope {

// ComfyUI's older form has scale_weight, and its newer one weight_scale.
void join_scales(StoredTensors& tensors) {
  for (auto at = tensors.begin(); at != tensors.end();) {
    const auto& [name, tensor] = *at;
    const size_t leaf_start = name.rfind('.') + 1;
    const std::string leaf = name.substr(leaf_start);
    const auto scaled = leaf == "scale_weight" || leaf == "weight_scale"
                            ? tensors.find(name.substr(0, leaf_start) + "weight")
                            : tensors.end();
    if (scaled != tensors.end()) {
      const Shape& shape = scaled->second.shape;
      const bool is_by_row = tensor.shape.rank() > 0 && shape.rank() > 0 && tensor.shape[0] == shape[0] &&
                             tensor.shape.count() == shape[0];
      require_input(tensor.shape.count() == 1 || is_by_row,
                    "{}: {} is {} for a weight of {}, but Upslope reads one scale, or one for each row. Use a file "
                    "that is not scaled in blocks",
                    tensor.file, quote(name), tensor.shape, shape);
      scaled->second.scale = std::make_shared<StoredTensor>(tensor);
    }
    // An input's scale serves only products of two fp8 operands.
    const bool is_marker =
        leaf == "scaled_fp8" || leaf == "comfy_quant" || leaf == "scale_input" || leaf == "input_scale";
    at = is_marker || scaled != tensors.end() ? tensors.erase(at) : std::next(at);
  }
}

}  // namespace upslope
