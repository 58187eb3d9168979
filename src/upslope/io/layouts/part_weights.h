#pragma once

#include <optional>

#include "upslope/io/formats/stored_tensor.h"

namespace upslope {

/// A stored tensor, or a run of its rows.
struct StoredRows {
  explicit StoredRows(StoredTensor whole) : tensor(std::move(whole)), shape(tensor.shape) {}

  StoredRows rows(int64_t start, int64_t count) const;
  /// Whether it is `wanted` but for axes of one value, which converters add and drop freely.
  bool fits(const Shape& wanted) const;
  Weight weight(const Shape& as) const;

  StoredTensor tensor;
  Shape shape;
  int64_t first_row = 0;
  bool swaps_halves = false;
};

/// One weight, and what LoRAs add to it.
struct PartWeight {
  /// factor * up * down, or factor * up.
  struct Update {
    float factor;
    StoredRows up;
    std::optional<StoredTensor> down;
  };

  Weight weight(const Shape& as) const;

  StoredRows base;
  std::vector<Update> updates{};
};

/// By diffusers' names.
using PartWeights = std::map<std::string, PartWeight>;

}  // namespace upslope
