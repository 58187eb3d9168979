#pragma once

#include <optional>
#include <variant>

#include "upslope/io/formats/stored_tensor.h"

namespace upslope {

/// A stored tensor, or a range of its rows.
struct StoredRows {
  explicit StoredRows(StoredTensor whole) : tensor(std::move(whole)), shape(tensor.shape) {}

  StoredRows rows(int64_t start, int64_t count) const;
  /// Returns whether the shape is `wanted`. It ignores axes of size 1, which converters add and drop freely, and a
  /// quantised format's padding.
  bool fits(const Shape& wanted) const;
  Weight weight(const Shape& as) const;

  StoredTensor tensor;
  Shape shape;
  int64_t first_row = 0;
  bool swaps_halves = false;
};

/// One weight, and the updates that LoRAs add to it.
struct ComponentWeight {
  /// A full-rank update, factor * values. The values take the shape in which the weight is requested.
  struct Difference {
    float factor;
    StoredRows values;
  };

  Weight weight(const Shape& as) const;

  StoredRows base;
  std::vector<std::variant<Difference, Weight::Update>> updates{};
  std::vector<StoredTensor> lora_tensors{};  // the tensors that the updates are made from
  bool is_replaced = false;                  // `base` is one of a LoRA's tensors
};

/// A component's weights, by diffusers' names.
using ComponentWeights = std::map<std::string, ComponentWeight>;

}  // namespace upslope
