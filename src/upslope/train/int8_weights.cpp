#include "upslope/train/int8_weights.h"

#include <algorithm>
#include <cmath>

#include "upslope/core/interrupt.h"
#include "upslope/io/host_threads.h"

namespace upslope::train {
namespace {

struct Int8Codes final : HostMemory {
  HostBuffer<int8_t> values;
};

/// Matches names such as layers.3.attention.to_q.weight. The embedders and the head are small and sensitive.
bool is_in_a_block(std::string_view name) {
  const size_t list = name.find('.');
  const size_t index = name.find_first_not_of("0123456789", list + 1);
  return std::ranges::count(name, '.') > 2 && index > list + 1 && name[index] == '.' && name.ends_with(".weight");
}

/// Returns the row's scale. It is NaN if the row is not finite, so that the loss is too.
float quantize_row(std::span<const float> row, std::span<int8_t> codes) {
  float largest = 0;
  for (const float value : row) largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : NAN;
  const float scale = largest / 127;
  std::ranges::transform(row, codes.begin(),
                         [&](float value) { return static_cast<int8_t>(scale > 0 ? std::lrint(value / scale) : 0); });
  return scale;
}

/// Returns a matrix in int8, with a scale for each row that maps its largest value to 127. Updates are kept.
Weight in_int8(const Weight& matrix) {
  constexpr int64_t rows_in_a_piece = 64;
  const int64_t rows = matrix.shape()[0];
  const auto columns = static_cast<size_t>(matrix.shape()[1]);
  const auto codes = std::make_shared<Int8Codes>();
  codes->values = HostBuffer<int8_t>(rows * columns);
  std::vector<float> scales(static_cast<size_t>(rows));
  int64_t first = 0;
  for (const Weight::Slice& slice : matrix.slices()) {
    parallel_for(divide_up(slice.rows, rows_in_a_piece), [&](size_t piece) {
      std::vector<float> values(columns);
      const int64_t start = static_cast<int64_t>(piece) * rows_in_a_piece;
      for (int64_t row = start; row < std::min(start + rows_in_a_piece, slice.rows); ++row) {
        slice.read(row, values);
        scales[first + row] = quantize_row(values, codes->values.span().subspan((first + row) * columns, columns));
      }
    });
    slice.memory->evict(slice.bytes);
    first += slice.rows;
  }
  Weight packed(matrix.shape(), Encoding::int8, std::as_bytes(codes->values.span()).data(), codes, std::move(scales));
  for (const Weight::Update& update : matrix.updates()) packed = packed.with_update(update);
  return packed;
}

}  // namespace

Weight Int8Weights::take(const std::string& name, const Shape& shape) {
  if (const auto known = quantized_.find(name); known != quantized_.end()) return known->second;
  Weight stored = source_->take(name, shape);
  const Weight::Slice& slice = stored.slices()[0];
  if (shape.rank() != 2 || slice.encoding != Encoding::plain || !is_in_a_block(name)) return stored;
  if (is_dry_run_) return {shape, Encoding::int8, slice.bytes.data(), slice.memory, {1}};
  throw_if_interrupted();
  return quantized_.emplace(name, in_int8(stored)).first->second;
}

}  // namespace upslope::train
