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

// As many sums as leave registers for one row of the panel and a factor: there are 16 below AVX-512, and else 32.
constexpr int64_t tile_rows = 6;
constexpr int64_t panel_vectors = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3 ? 2 : 4;
/// A panel is a matrix of this width, in one piece.
constexpr int64_t panel_width = panel_vectors * lanes;

template <int64_t Rows, class Finish>
HWY_INLINE void multiply_tile(const float* matrix, int64_t stride, int64_t first, const float* panel, int64_t depth,
                              const Finish& finish) {
  Vector sums[Rows * panel_vectors];  // NOLINT(modernize-avoid-c-arrays): std::array drops the vector's attributes
  HWY_UNROLL(24)
  for (Vector& sum : sums) sum = splat(0);
  const float* rows = matrix + (first * stride);
  HWY_UNROLL(4)
  for (int64_t i = 0; i < depth; ++i, panel += panel_width) {
    HWY_UNROLL(24)
    for (int64_t at = 0; at < Rows * panel_vectors; ++at) {
      const Vector factor = splat(rows[(at / panel_vectors * stride) + i]);
      sums[at] = hn::MulAdd(factor, hn::LoadU(floats, panel + (at % panel_vectors * lanes)), sums[at]);
    }
  }
  HWY_UNROLL(24)
  for (int64_t at = 0; at < Rows * panel_vectors; ++at) {
    finish(first + (at / panel_vectors), at % panel_vectors * lanes, sums[at]);
  }
}

/// matrix [rows, depth] times panel [depth, panel_width]. Each vector of the product goes to finish(row, column, sums).
template <class Finish>
HWY_INLINE void multiply_panel(const float* matrix, int64_t stride, int64_t rows, const float* panel, int64_t depth,
                               const Finish& finish) {
  int64_t row = 0;
  for (; row + tile_rows <= rows; row += tile_rows) multiply_tile<tile_rows>(matrix, stride, row, panel, depth, finish);
  for (; row + 2 <= rows; row += 2) multiply_tile<2>(matrix, stride, row, panel, depth, finish);
  if (row < rows) multiply_tile<1>(matrix, stride, row, panel, depth, finish);
}

}  // namespace upslope::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
