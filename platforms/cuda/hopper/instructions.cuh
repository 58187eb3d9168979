#pragma once

// Hopper's asynchronous instructions, as the PTX manual gives them. Shared memory is named by 32-bit addresses.

#include <cuda.h>

#include <cstdint>

namespace upslope::cuda::hopper {

constexpr int warpgroup_threads = 128;

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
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

/// A numbered barrier between two warpgroups, at which one waits and the other only signals.
__device__ inline void await_signal(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(2 * warpgroup_threads) : "memory");
}
__device__ inline void signal(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(2 * warpgroup_threads) : "memory");
}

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

  /// At the same address in another block of the cluster.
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

/// Copies a box of a 4-D tensor to the same place in each block of the mask, and counts its bytes at their barriers.
__device__ inline void broadcast_box(uint32_t to, const CUtensorMap& map, int4 corner, Barrier barrier,
                                     uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(barrier.address), "h"(blocks)
      : "memory");
}

/// Names a matrix of 128-byte swizzled rows. Where it is transposed, its next 64 columns lie `column_step` bytes on.
__device__ inline uint64_t matrix_descriptor(uint32_t address, uint32_t column_step) {
  constexpr uint64_t eight_rows = 8 * 128;
  constexpr uint64_t swizzle_128 = 1;
  return ((address & 0x3ffffU) >> 4) | (uint64_t{column_step >> 4} << 16) | ((eight_rows >> 4) << 32) |
         (swizzle_128 << 62);
}

/// A warpgroup's 64 x 128 fp32 sums. Thread t of a warp holds rows t / 4 and t / 4 + 8 of the warp's 16: value i is in
/// the second if i & 2, at column i / 4 * 8 + t % 4 * 2 + i % 2.
using Sums = float[64];
/// A warpgroup's 64 x 128 bf16 left operand. Pair i holds what would be values 2i and 2i + 1 of Sums.
using Pairs = uint32_t[32];

#define UPSLOPE_EIGHT(x, i)                                                                                         \
  "+f"((x)[i]), "+f"((x)[(i) + 1]), "+f"((x)[(i) + 2]), "+f"((x)[(i) + 3]), "+f"((x)[(i) + 4]), "+f"((x)[(i) + 5]), \
      "+f"((x)[(i) + 6]), "+f"((x)[(i) + 7])

/// Queues sums = a b, or sums += a b, over 16 of the inner axis. `a` is four Pairs' values.
template <bool TransposedB>
__device__ void queue_product(Sums& sums, const uint32_t* a, uint64_t b, bool accumulate) {
  asm volatile(
      "{ .reg .pred keep;\n"
      "setp.ne.b32 keep, %69, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, "
      "%24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, "
      "%46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
      "}, {%64, %65, %66, %67}, %68, keep, 1, 1, %70; }"
      : UPSLOPE_EIGHT(sums, 0), UPSLOPE_EIGHT(sums, 8), UPSLOPE_EIGHT(sums, 16), UPSLOPE_EIGHT(sums, 24),
        UPSLOPE_EIGHT(sums, 32), UPSLOPE_EIGHT(sums, 40), UPSLOPE_EIGHT(sums, 48), UPSLOPE_EIGHT(sums, 56)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(static_cast<int>(accumulate)),
        "n"(TransposedB ? 1 : 0));
}

#undef UPSLOPE_EIGHT

/// Keeps the compiler from moving a use of these registers across this point.
__device__ inline void pin(Sums& sums) {
#pragma unroll
  for (float& value : sums) asm volatile("" : "+f"(value)::"memory");
}
__device__ inline void pin(Pairs& pairs) {
#pragma unroll
  for (uint32_t& pair : pairs) asm volatile("" : "+r"(pair)::"memory");
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Until all but the newest `Pending` committed groups are done.
template <int Pending>
__device__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

__device__ inline float power_of_two(float x) {
  float y = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

}  // namespace upslope::cuda::hopper
