#pragma once

#include "cuda/elements.cuh"
#include "cuda/hopper/instructions.cuh"

namespace upslope::cuda::hopper {

// Warp specialisation: a block has two or three consumer warpgroups, and a producer warpgroup in which one thread
// loads.
constexpr int warpgroup_warps = warpgroup_threads / warp_threads;
constexpr int threads_for(int warpgroups) { return (warpgroups + 1) * warpgroup_threads; }
constexpr uint32_t swizzle_period = 1024;

/// With programmatic dependent launch, a kernel may start before the one before it has finished.
__device__ inline void wait_for_earlier_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

/// Waits until the block may use its barriers and its inputs, and returns this thread's warpgroup.
/// A kernel that `runs_beside` the one before it shares its inputs, which were ready when that one let it start.
__device__ inline int begin_warpgroups(bool runs_beside = false) {
  sync_cluster();
  if (!runs_beside) wait_for_earlier_kernel();
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
  return __shfl_sync(full_warp_mask, static_cast<int>(threadIdx.x / warpgroup_threads), 0);
}

/// Runs load() in one thread and compute(warpgroup) in the first `Warpgroups`, which get the last's spare registers.
template <int Warpgroups = 2, int LoadRegisters = Warpgroups == 2 ? 24 : 32, class Load, class Compute>
__device__ void warp_specialize(Load load, Compute compute, bool runs_beside = false) {
  constexpr int launched = 512 / (Warpgroups + 1) / 8 * 8;  // Each thread starts with this many registers.
  const int warpgroup = begin_warpgroups(runs_beside);
  if (warpgroup == Warpgroups) {
    give_up_registers<LoadRegisters>();
    if (threadIdx.x % warpgroup_threads == 0) load();
    sync_cluster();  // no block may end while another still signals to it
  } else {
    take_registers<((launched * (Warpgroups + 1)) - LoadRegisters) / Warpgroups / 8 * 8>();
    compute(warpgroup);
    sync_cluster();
  }
  // The next kernel waits only for this one. This comes last, since a warp that waits would hold up the block's work.
  if (runs_beside) wait_for_earlier_kernel();
}

/// Calls body(index) for the jobs of this cluster of `Blocks`. Clusters take jobs round-robin.
template <int Blocks, class Body>
__device__ void for_each_job(int jobs, Body body) {
  const int clusters = static_cast<int>(gridDim.x / Blocks);
  for (int index = static_cast<int>(blockIdx.x / Blocks); index < jobs; index += clusters) body(index);
}

/// Calls load(half, blocks) for the halves of a tile that this block loads, with a mask of the blocks that get each.
/// The two blocks of a cluster each multicast one half to both, unless they need different tiles.
template <class Load>
__device__ void load_halves(bool is_alone, Load load) {
  const auto block = static_cast<int>(blockIdx.x % 2);
  const auto blocks = static_cast<uint16_t>(is_alone ? 1 << block : 0b11);
  load(block, blocks);
  if (is_alone) load(1 - block, blocks);
}

/// The start of the dynamic shared memory, aligned for swizzling.
__device__ inline uint32_t shared_start() {
  extern __shared__ std::byte shared[];  // NOLINT(readability-redundant-declaration)
  return (shared_address(shared) + swizzle_period - 1) & -swizzle_period;
}

/// A multi-stage pipeline of tiles through the shared memory of a cluster's `Blocks`. The producer and every consumer
/// thread each keep their own stage and phase.
template <int Stages, uint32_t TileBytes, int Blocks, int Warpgroups = 2>
class TmaPipeline {
 public:
  static_assert(TileBytes % swizzle_period == 0);
  static constexpr uint32_t bytes = (Stages * TileBytes) + swizzle_period;  // the tiles, and then their barriers
  /// Returns the dynamic shared memory for `count` pipelines, with room to align the first.
  static constexpr uint32_t shared_bytes_for(int count) { return (count * bytes) + swizzle_period; }

  /// Pipelines of one type follow each other from `offset` on.
  /// The shuffle keeps the compiler from recomputing the address in every iteration, from a slow special register.
  __device__ explicit TmaPipeline(int index, uint32_t offset = 0, int releasing_blocks = Blocks)
      : address_(__shfl_sync(full_warp_mask, shared_start(), 0) + offset + (index * bytes)) {
    for (int stage = 0; threadIdx.x == 0 && stage < Stages; ++stage) {
      full_barrier(stage).initialise(1);
      empty_barrier(stage).initialise(releasing_blocks * Warpgroups * warpgroup_warps);
    }
  }

  /// Waits for an empty stage, then calls start(tile, barrier) to issue copies of `coming` bytes in total.
  template <class Start>
  __device__ void load(uint32_t coming, Start start) {
    empty_barrier(stage_).wait(parity_ ^ 1);
    full_barrier(stage_).arrive_expecting(coming);
    start(tile(), full_barrier(stage_));
    advance();
  }

  __device__ uint32_t consumer_wait() const {
    full_barrier(stage_).wait(parity_);
    return tile();
  }

  __device__ void consumer_release() { consumer_release(lane() < Blocks ? lane() : -1); }

  /// Each lane tells one block of the cluster, unless its `block` is negative.
  __device__ void consumer_release(int block) {
    if (block >= 0) empty_barrier(stage_).arrive_in(block);
    advance();
  }

  /// One warp releases a stage that the consumers have left to it.
  __device__ void release_for_consumers() {
    static_assert(Blocks == 1);
    consumer_release(lane() < Warpgroups * warpgroup_warps ? 0 : -1);
  }

  /// Returns the state of the next stage, so that a consumer can wait on it while still using this one.
  __device__ TmaPipeline next() const {
    TmaPipeline ahead = *this;
    ahead.advance();
    return ahead;
  }

 private:
  __device__ void advance() {
    if (++stage_ < Stages) return;
    stage_ = 0;
    parity_ ^= 1;
  }

  __device__ uint32_t tile() const { return address_ + (stage_ * TileBytes); }
  __device__ Barrier full_barrier(int stage) const { return {address_ + (Stages * TileBytes) + (16 * stage)}; }
  __device__ Barrier empty_barrier(int stage) const { return {full_barrier(stage).address + 8}; }

  uint32_t address_;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

}  // namespace upslope::cuda::hopper
