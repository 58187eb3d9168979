#include "upslope/core/decode.h"

namespace upslope::decode {

void run(Encoding encoding, const uint8_t* bytes, int64_t count, float* results) {
  with_encoding(encoding, [&]<Encoding E>() {
    constexpr int together = 16;
    int64_t i = 0;
    for (; i + together <= count; i += together) values<E, together>(bytes, i, results + i);
    for (; i < count; ++i) values<E, 1>(bytes, i, results + i);
  });
}

void scale_runs(std::span<float> row, std::span<const float> scales) {
  if (scales.empty()) return;
  const size_t length = row.size() / scales.size();
  for (size_t i = 0; i < scales.size(); ++i) {
    const float scale = scales[i];
    for (float& value : row.subspan(i * length, length)) value *= scale;
  }
}

void rotate_groups(std::span<float> row, int64_t group) {
  for (int64_t stride = 1; stride < group; stride *= 4) rotate_fours(row.data(), std::ssize(row), stride);
}

}  // namespace upslope::decode
