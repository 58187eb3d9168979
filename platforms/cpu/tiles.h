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

using Ints = hn::Vec<hn::RebindToSigned<Floats>>;

HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sums) { return hn::MulAdd(a, b, sums); }

/// Each lane of the factors holds two int16, and both products join its sum.
HWY_INLINE Ints multiply_add(Ints a, Ints b, Ints sums) {
  const hn::Repartition<int16_t, Floats> halves;
  return hn::Add(sums, hn::WidenMulPairwiseAdd(ints, hn::BitCast(halves, a), hn::BitCast(halves, b)));
}

template <int64_t Rows, class T, class Finish>
HWY_INLINE void multiply_tile(const T* matrix, int64_t stride, int64_t first, const T* panel, int64_t depth,
                              const Finish& finish) {
  const hn::ScalableTag<T> tag;
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): std::array drops the vector's attributes
  hn::Vec<decltype(tag)> sums[Rows * panel_vectors];
  HWY_UNROLL(24)
  for (auto& sum : sums) sum = hn::Zero(tag);
  const T* rows = matrix + (first * stride);
  HWY_UNROLL(1)  // or the integer sums spill
  for (int64_t i = 0; i < depth; ++i, panel += panel_width) {
    HWY_UNROLL(24)
    for (int64_t at = 0; at < Rows * panel_vectors; ++at) {
      const auto factor = hn::Set(tag, rows[(at / panel_vectors * stride) + i]);
      sums[at] = multiply_add(factor, hn::LoadU(tag, panel + (at % panel_vectors * lanes)), sums[at]);
    }
  }
  HWY_UNROLL(24)
  for (int64_t at = 0; at < Rows * panel_vectors; ++at) {
    finish(first + (at / panel_vectors), at % panel_vectors * lanes, sums[at]);
  }
}

/// matrix [rows, depth] times panel [depth, panel_width]. Each vector of the product goes to finish(row, column, sums).
template <class T, class Finish>
HWY_INLINE void multiply_panel(const T* matrix, int64_t stride, int64_t rows, const T* panel, int64_t depth,
                               const Finish& finish) {
  int64_t row = 0;
  for (; row + tile_rows <= rows; row += tile_rows) multiply_tile<tile_rows>(matrix, stride, row, panel, depth, finish);
  for (; row + 2 <= rows; row += 2) multiply_tile<2>(matrix, stride, row, panel, depth, finish);
  if (row < rows) multiply_tile<1>(matrix, stride, row, panel, depth, finish);
}

}  // namespace upslope::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
