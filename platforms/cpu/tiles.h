// The register tile under our own matrix products. Highway compiles it again for each instruction set.
#if defined(UPSLOPE_CPU_TILES_H) == defined(HWY_TARGET_TOGGLE)
#ifdef UPSLOPE_CPU_TILES_H
#undef UPSLOPE_CPU_TILES_H
#else
#define UPSLOPE_CPU_TILES_H
#endif

#include "cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace upslope::cpu::HWY_NAMESPACE {

/// A panel is a matrix of this width, in one piece.
constexpr int64_t panel_vectors = 3;
constexpr int64_t panel_width = panel_vectors * lanes;
/// As many rows of sums as leave registers for one row of the panel and one factor.
constexpr int64_t tile_rows = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3 ? 4 : 8;

template <int64_t Rows, class Finish>
HWY_INLINE void multiply_tile(const float* matrix, int64_t stride, int64_t first, const float* panel, int64_t depth,
                              const Finish& finish) {
  Vector sums[Rows][panel_vectors];  // NOLINT(modernize-avoid-c-arrays): std::array drops the vector's attributes
  HWY_UNROLL(8)
  for (auto& row : sums) row[0] = row[1] = row[2] = splat(0);
  const float* rows = matrix + (first * stride);
  HWY_UNROLL(4)
  for (int64_t i = 0; i < depth; ++i, panel += panel_width) {
    const Vector left = hn::LoadU(floats, panel);
    const Vector middle = hn::LoadU(floats, panel + lanes);
    const Vector right = hn::LoadU(floats, panel + (2 * lanes));
    HWY_UNROLL(8)
    for (int64_t row = 0; row < Rows; ++row) {
      const Vector factor = splat(rows[(row * stride) + i]);
      sums[row][0] = hn::MulAdd(factor, left, sums[row][0]);
      sums[row][1] = hn::MulAdd(factor, middle, sums[row][1]);
      sums[row][2] = hn::MulAdd(factor, right, sums[row][2]);
    }
  }
  HWY_UNROLL(8)
  for (int64_t row = 0; row < Rows; ++row) {
    finish(first + row, 0, sums[row][0]);
    finish(first + row, lanes, sums[row][1]);
    finish(first + row, 2 * lanes, sums[row][2]);
  }
}

/// matrix [rows, depth] times panel [depth, panel_width]. Each vector of the product goes to finish(row, column, sums).
template <class Finish>
HWY_INLINE void multiply_panel(const float* matrix, int64_t stride, int64_t rows, const float* panel, int64_t depth,
                               const Finish& finish) {
  int64_t row = 0;
  for (; row + tile_rows <= rows; row += tile_rows) multiply_tile<tile_rows>(matrix, stride, row, panel, depth, finish);
  for (; row < rows; ++row) multiply_tile<1>(matrix, stride, row, panel, depth, finish);
}

}  // namespace upslope::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
