#pragma once

// Hopper's asynchronous instructions, as the PTX manual gives them. Shared memory is named by 32-bit addresses.

#include <cuda.h>
#include <cuda_bf16.h>

#include <cstdint>

#include "cuda/fragments.cuh"

namespace upslope::cuda::hopper {

constexpr int warpgroup_threads = 128;

template <class T>
__device__ T& shared_at(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

template <int Registers>
__device__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

/// A named barrier opens once `threads` have reached it, by waiting or by arriving. Barrier 0 is __syncthreads'.
struct NamedBarrier {
  int id;
  int threads;

  __device__ void wait() const { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
  __device__ void arrive() const { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
};

__device__ inline void sync_warpgroup(int barrier) { NamedBarrier{barrier, warpgroup_threads}.wait(); }

/// An mbarrier. A phase ends when all its arrivals, and all the bytes that it expects, have come.
struct Barrier {
  uint32_t address;

  __device__ void initialise(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\nfence.mbarrier_init.release.cluster;" ::"r"(address),
                 "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive_expecting(uint32_t bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  /// Arrives at the barrier with the same address in another block of the cluster.
  __device__ void arrive_in(uint32_t block) const {
    asm volatile(
        "{ .reg .b32 remote;\n"
        "mapa.shared::cluster.u32 remote, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address),
        "r"(block)
        : "memory");
  }

  __device__ void wait(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

/// Loads a box of a 4-D tensor by TMA, and counts its bytes at the barrier. `corner` lists the innermost axis first.
__device__ inline void tma_load(uint32_t to, const CUtensorMap& map, int4 corner, Barrier barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
      "[%6];" ::"r"(to),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(barrier.address)
      : "memory");
}

/// Starts to bring a box into the L2 cache.
__device__ inline void tma_prefetch(const CUtensorMap& map, int4 corner) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(corner.x),
               "r"(corner.y), "r"(corner.z), "r"(corner.w));
}

/// Multicasts a box to the same address in each block of the mask `blocks`.
__device__ inline void tma_load_multicast(uint32_t to, const CUtensorMap& map, int4 corner, Barrier barrier,
                                          uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(barrier.address), "h"(blocks)
      : "memory");
}

/// Multicasts a box of a 5-D tensor, which spans the three middle axes entirely.
__device__ inline void tma_load_multicast_5d(uint32_t to, const CUtensorMap& map, int inner, int outer, Barrier barrier,
                                             uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %3, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(inner), "r"(0), "r"(outer), "r"(barrier.address), "h"(blocks)
      : "memory");
}

/// Loads contiguous bytes.
__device__ inline void bulk_copy(uint32_t to, const void* from, uint32_t bytes, Barrier barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(barrier.address)
               : "memory");
}

/// Multicasts contiguous bytes.
__device__ inline void bulk_copy_multicast(uint32_t to, const void* from, uint32_t bytes, Barrier barrier,
                                           uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], "
      "%4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier.address), "h"(blocks)
      : "memory");
}

/// Stores a box to a 4-D tensor by TMA, clipped to its bounds. Each thread that wrote the box must have fenced.
__device__ inline void tma_store(uint32_t from, const CUtensorMap& map, int4 corner) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];\n"
      "cp.async.bulk.commit_group;" ::"r"(from),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w)
      : "memory");
}

/// Makes this thread's shared memory writes visible to TMA and wgmma.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Adds contiguous floats to those in global memory, atomically. This counts as a TMA store.
__device__ inline void bulk_add(void* to, uint32_t from, uint32_t bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;" ::"l"(to),
      "r"(from), "r"(bytes)
      : "memory");
}

/// Waits until this thread's TMA stores have finished reading shared memory.
__device__ inline void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

/// A warp stores four 8 x 8 matrices of 16-bit values. Each lane names one row, and holds a pair of each matrix.
__device__ inline void stmatrix(uint32_t row, const uint32_t* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(pairs[0]),
               "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

/// The store is predicated, since a branch would keep the surrounding instructions from overlapping.
__device__ inline void store_if(bool wanted, void* to, uint4 words) {
  asm volatile(
      "{ .reg .pred wanted;\n"
      "setp.ne.b32 wanted, %0, 0;\n"
      "@wanted st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(static_cast<int>(wanted)),
      "l"(to), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w));
}

__device__ inline void store_if(bool wanted, void* to, uint2 words) {
  asm volatile(
      "{ .reg .pred wanted;\n"
      "setp.ne.b32 wanted, %0, 0;\n"
      "@wanted st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(static_cast<int>(wanted)),
      "l"(to), "r"(words.x), "r"(words.y));
}

/// Returns the wgmma descriptor of a swizzled matrix whose groups of eight rows are `eight_rows` bytes apart. If it is
/// transposed, its next 64 columns are `column_step` bytes further. The swizzle depends only on the address, so a
/// matrix may start on any row.
template <uint32_t RowBytes>
__device__ uint64_t matrix_descriptor(uint32_t address, uint32_t eight_rows = 8 * RowBytes, uint32_t column_step = 0) {
  static_assert(RowBytes == 128 || RowBytes == 64);
  constexpr uint64_t swizzle = RowBytes == 128 ? 1 : 2;
  return ((address & 0x3ffffU) >> 4) | (uint64_t{column_step >> 4} << 16) | (uint64_t{eight_rows >> 4} << 32) |
         (swizzle << 62);
}

__device__ inline uint64_t advanced(uint64_t descriptor, uint32_t bytes) { return descriptor + (bytes >> 4); }

__device__ inline uint32_t to_pair(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return *reinterpret_cast<const uint32_t*>(&pair);
}

/// These two conversions saturate, and keep a NaN.
__device__ inline uint32_t to_fp16_pair(float low, float high) {
  uint32_t pair = 0;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline uint16_t to_fp8_pair(float low, float high) {
  uint16_t pair = 0;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

/// A thread's fragment of a 64 x 128 fp32 accumulator.
using Accumulator = float[64];
/// A thread's fragment of a 64 x 128 bf16 operand A. Pair i corresponds to accumulator values 2i and 2i + 1.
using FragmentA = uint32_t[32];

#define UPSLOPE_EIGHT(x, i)                                                                                         \
  "+f"((x)[i]), "+f"((x)[(i) + 1]), "+f"((x)[(i) + 2]), "+f"((x)[(i) + 3]), "+f"((x)[(i) + 4]), "+f"((x)[(i) + 5]), \
      "+f"((x)[(i) + 6]), "+f"((x)[(i) + 7])
#define UPSLOPE_THIRTY_TWO(x) UPSLOPE_EIGHT(x, 0), UPSLOPE_EIGHT(x, 8), UPSLOPE_EIGHT(x, 16), UPSLOPE_EIGHT(x, 24)
#define UPSLOPE_SIXTY_FOUR(x) UPSLOPE_THIRTY_TWO(x), UPSLOPE_THIRTY_TWO((x) + 32)
#define UPSLOPE_FIRST_32                                                                                           \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, " \
  "%24, %25, %26, %27, %28, %29, %30, %31"
#define UPSLOPE_FIRST_64                                                     \
  UPSLOPE_FIRST_32                                                           \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, " \
  "%46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

/// Issues sums = a b, or sums += a b, as a 64 x 128 wgmma with K = 16. `a` is four registers of a FragmentA.
template <bool TransposedB>
__device__ void wgmma(Accumulator& sums, const uint32_t* a, uint64_t b, bool accumulate) {
  asm volatile(
      "{ .reg .pred keep;\n"
      "setp.ne.b32 keep, %69, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" UPSLOPE_FIRST_64
      "}, {%64, %65, %66, %67}, %68, keep, 1, 1, %70; }"
      : UPSLOPE_SIXTY_FOUR(sums)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(static_cast<int>(accumulate)),
        "n"(TransposedB ? 1 : 0));
}

/// Issues a 64 x 128 wgmma with both operands in shared memory.
__device__ inline void wgmma(Accumulator& sums, uint64_t a, uint64_t b, bool accumulate) {
  asm volatile(
      "{ .reg .pred keep;\n"
      "setp.ne.b32 keep, %66, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" UPSLOPE_FIRST_64 "}, %64, %65, keep, 1, 1, 0, 0; }"
      : UPSLOPE_SIXTY_FOUR(sums)
      : "l"(a), "l"(b), "r"(static_cast<int>(accumulate)));
}

/// Issues a 64 x 64 wgmma with `a` in registers.
template <bool TransposedB>
__device__ void wgmma(float (&sums)[32], const uint32_t* a, uint64_t b, bool accumulate) {
  asm volatile(
      "{ .reg .pred keep;\n"
      "setp.ne.b32 keep, %37, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" UPSLOPE_FIRST_32
      "}, {%32, %33, %34, %35}, %36, keep, 1, 1, %38; }"
      : UPSLOPE_THIRTY_TWO(sums)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(static_cast<int>(accumulate)),
        "n"(TransposedB ? 1 : 0));
}

/// Issues a 64 x 64 wgmma with both operands in shared memory. Transposed ones are MN-major.
template <bool BothTransposed = false>
__device__ void wgmma(float (&sums)[32], uint64_t a, uint64_t b, bool accumulate) {
  asm volatile(
      "{ .reg .pred keep;\n"
      "setp.ne.b32 keep, %34, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" UPSLOPE_FIRST_32 "}, %32, %33, keep, 1, 1, %35, %35; }"
      : UPSLOPE_THIRTY_TWO(sums)
      : "l"(a), "l"(b), "r"(static_cast<int>(accumulate)), "n"(BothTransposed ? 1 : 0));
}

/// Issues sums += a b as a 64 x 96 wgmma with both operands in shared memory.
__device__ inline void wgmma(float (&sums)[48], uint64_t a, uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n96k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, "
      "%24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, "
      "%46, %47"
      "}, %48, %49, 1, 1, 1, 0, 0;"
      : UPSLOPE_EIGHT(sums, 0), UPSLOPE_EIGHT(sums, 8), UPSLOPE_EIGHT(sums, 16), UPSLOPE_EIGHT(sums, 24),
        UPSLOPE_EIGHT(sums, 32), UPSLOPE_EIGHT(sums, 40)
      : "l"(a), "l"(b));
}

/// Issues sums += a b as a 64 x 8 wgmma with both operands in shared memory.
__device__ inline void wgmma(float (&sums)[4], uint64_t a, uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
               : "l"(a), "l"(b));
}

#undef UPSLOPE_FIRST_64
#undef UPSLOPE_FIRST_32
#undef UPSLOPE_SIXTY_FOUR
#undef UPSLOPE_THIRTY_TWO
#undef UPSLOPE_EIGHT

/// Keeps the compiler from moving a use of these registers across this point.
template <int Count>
__device__ void fence_operand(float (&sums)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}
template <int Count>
__device__ void fence_operand(uint32_t (&words)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(words[i])::"memory");
}

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until all but the newest `Pending` committed wgmma groups are done.
template <int Pending>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

}  // namespace upslope::cuda::hopper
