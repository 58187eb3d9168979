#pragma once

#include <mutex>
#include <optional>

#include "upslope/io/formats/stored_tensor.h"

namespace upslope {

/// A matrix's Scaling, as its file holds it.
class StoredScaling {
 public:
  /// One scale for each block of so many rows and columns.
  struct Blocks {
    StoredTensor scales;
    int64_t rows;
    int64_t columns;
    bool is_tiled;  // bytes, in the order that cuBLAS takes them
  };

  StoredScaling(const Shape& matrix, std::optional<Blocks> blocks, int64_t rotation,
                std::optional<StoredTensor> columns)
      : matrix_(matrix), blocks_(std::move(blocks)), rotation_(rotation), columns_(std::move(columns)) {}

  /// How many bytes the tiled scales of `matrix` take, in blocks of `columns`.
  static int64_t tiled_size(const Shape& matrix, int64_t columns);

  /// The first call reads the scales, and puts them in the order of the rows.
  Scaling read() const;

 private:
  Shape matrix_;
  std::optional<Blocks> blocks_;
  int64_t rotation_;
  std::optional<StoredTensor> columns_;
  mutable std::mutex mutex_;  // a job is rehearsed while another runs
  mutable Scaling read_;
};

}  // namespace upslope
