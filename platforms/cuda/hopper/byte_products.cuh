#pragma once

// wgmma on 8-bit operands, with K = 32. Accumulators are held as words: int32 for i8, and fp32 for fp8.

#include "cuda/hopper/instructions.cuh"
#include "upslope/core/dtype.h"
#include "upslope/core/fp8_attributes.h"

namespace upslope::cuda::hopper {

constexpr uint32_t step_bytes = 32;

#define UPSLOPE_4(x, i) "+r"((x)[i]), "+r"((x)[(i) + 1]), "+r"((x)[(i) + 2]), "+r"((x)[(i) + 3])
#define UPSLOPE_16(x, i) UPSLOPE_4(x, i), UPSLOPE_4(x, (i) + 4), UPSLOPE_4(x, (i) + 8), UPSLOPE_4(x, (i) + 12)
#define UPSLOPE_64(x, i) UPSLOPE_16(x, i), UPSLOPE_16(x, (i) + 16), UPSLOPE_16(x, (i) + 32), UPSLOPE_16(x, (i) + 48)
#define UPSLOPE_TEN(tens)                                                                                             \
  ", %" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, %" #tens "5, %" #tens "6, %" #tens "7, %" #tens \
  "8, %" #tens "9"
#define UPSLOPE_FIRST_60 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9" UPSLOPE_TEN(1) UPSLOPE_TEN(2) UPSLOPE_TEN(3) UPSLOPE_TEN(4) UPSLOPE_TEN(5)

/// Issues a 64 x 128 i8 wgmma into the first 64 words. `a` is four registers of four consecutive values each, from rows
/// 0, 1, 0 and 1 as row_of counts them.
__device__ inline void wgmma_i8(uint32_t (&sums)[68], const uint32_t* a, uint64_t b, bool accumulate) {
  asm volatile(
      "{ .reg .pred keep;\n"
      "setp.ne.b32 keep, %69, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" UPSLOPE_FIRST_60
      ", %60, %61, %62, %63}, {%64, %65, %66, %67}, %68, keep; }"
      : UPSLOPE_64(sums, 0)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(static_cast<int>(accumulate)));
}

/// Issues a 64 x 136 fp8 wgmma, with `a` in registers as above.
__device__ inline void wgmma_fp8(uint32_t (&sums)[68], const uint32_t* a, uint64_t b, bool accumulate) {
  asm volatile(
      "{ .reg .pred keep;\n"
      "setp.ne.b32 keep, %73, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n136k32.f32.e4m3.e4m3 {" UPSLOPE_FIRST_60
      ", %60, %61, %62, %63, %64, %65, %66, %67}, {%68, %69, %70, %71}, %72, keep, 1, 1; }"
      : UPSLOPE_64(sums, 0), UPSLOPE_4(sums, 64)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(static_cast<int>(accumulate)));
}

#define UPSLOPE_TRAINING_PRODUCT(types)                                          \
  asm volatile(                                                                  \
      "{ .reg .pred keep;\n"                                                     \
      "setp.ne.b32 keep, %66, 0;\n"                                              \
      "wgmma.mma_async.sync.aligned.m64n128k32.f32." types " {" UPSLOPE_FIRST_60 \
      ", %60, %61, %62, %63}, %64, %65, keep, 1, 1; }"                           \
      : UPSLOPE_64(sums, 0)                                                      \
      : "l"(a), "l"(b), "r"(static_cast<int>(accumulate)))

/// Issues a 64 x 128 fp8 wgmma, with both operands in shared memory. `a` may be in either fp8 format.
template <op::Fp8Format Format>
__device__ void wgmma_fp8(uint32_t (&sums)[64], uint64_t a, uint64_t b, bool accumulate) {
  if constexpr (Format == op::Fp8Format::e4m3) {  // NOLINT(bugprone-branch-clone): it does not read the instructions
    UPSLOPE_TRAINING_PRODUCT("e4m3.e4m3");
  } else {
    UPSLOPE_TRAINING_PRODUCT("e5m2.e4m3");
  }
}

#define UPSLOPE_WIDE_PRODUCT(types, tail)                                                                             \
  asm volatile(                                                                                                       \
      "{ .reg .pred keep;\n"                                                                                          \
      "setp.ne.b32 keep, %130, 0;\n"                                                                                  \
      "wgmma.mma_async.sync.aligned.m64n256" types " {" UPSLOPE_FIRST_60 UPSLOPE_TEN(6) UPSLOPE_TEN(7) UPSLOPE_TEN(8) \
          UPSLOPE_TEN(9) UPSLOPE_TEN(10)                                                                              \
              UPSLOPE_TEN(11) ", %120, %121, %122, %123, %124, %125, %126, %127}, %128, %129, keep" tail "; }"        \
      : UPSLOPE_64(sums, 0), UPSLOPE_64(sums, 64)                                                                     \
      : "l"(a), "l"(b), "r"(static_cast<int>(accumulate)), "n"(TransposedA ? 1 : 0), "n"(TransposedB ? 1 : 0))

/// Issues a 64 x 256 wgmma, with both operands in shared memory. It takes bf16 too, in as many bytes, and only then
/// may an operand be transposed, which means MN-major.
template <DType Type, bool TransposedA = false, bool TransposedB = false>
__device__ void wgmma_n256(uint32_t (&sums)[128], uint64_t a, uint64_t b, bool accumulate) {
  if constexpr (Type == DType::i8) {  // NOLINT(bugprone-branch-clone): it does not read the instructions
    UPSLOPE_WIDE_PRODUCT("k32.s32.s8.s8", "");
  } else if constexpr (Type == DType::fp8) {
    UPSLOPE_WIDE_PRODUCT("k32.f32.e4m3.e4m3", ", 1, 1");
  } else {
    UPSLOPE_WIDE_PRODUCT("k16.f32.bf16.bf16", ", 1, 1, %131, %132");
  }
}

#undef UPSLOPE_WIDE_PRODUCT
#undef UPSLOPE_TRAINING_PRODUCT
#undef UPSLOPE_FIRST_60
#undef UPSLOPE_TEN
#undef UPSLOPE_64
#undef UPSLOPE_16
#undef UPSLOPE_4

}  // namespace upslope::cuda::hopper
