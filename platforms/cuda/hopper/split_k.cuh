#pragma once

// Split-K for a persistent GEMM's last wave. The clusters that it would leave idle take the end of the others' K, and
// hand them their partial sums. A tile's owner adds those in a fixed order, so the result is deterministic.

#include <algorithm>

#include "cuda/hopper/pipeline.cuh"

namespace upslope::cuda::hopper {

/// A cluster's steps of one job.
struct Segment {
  int job;
  int first_step;
  int steps;
  int slot;      // If this is not negative, the sums are partial, and go to that slot.
  int incoming;  // The number of partial sums that an owner adds.
};

struct SplitK {
  static constexpr int handover_steps = 4;  // Storing or adding partial sums takes as long as this many steps.

  int whole_jobs;  // These come first, and are not split.
  int split_jobs;
  int helpers;  // These are the first clusters. The card starts them first, so no owner can keep them from running.
  int parts;    // The number of partial sums of each split job.
  int part_steps;

  static SplitK of(int jobs, int steps, int clusters) {
    const int rest = jobs % clusters;
    if (rest == 0) return {jobs};
    const int parts = std::clamp((clusters - rest) / rest, 1, 3);
    const int helpers = std::min(clusters - rest, parts * rest);
    const auto each = static_cast<int>(divide_up(parts * rest, helpers));
    const int part_steps = (steps - (each * handover_steps)) / (each + parts);
    if (part_steps <= handover_steps) return {jobs};
    return {jobs - rest, rest, helpers, parts, part_steps};
  }

  /// Returns the time that all jobs take, as a multiple of one's.
  double waves(int steps, int clusters) const {
    const auto saved = static_cast<double>(parts * (part_steps - handover_steps));
    return static_cast<double>(divide_up(whole_jobs + split_jobs, clusters)) - (saved / steps);
  }

  constexpr int slots() const { return parts * split_jobs; }
  constexpr int slot_of(int job, int part) const { return (part * split_jobs) + job - whole_jobs; }

  /// Calls body(segment) for all of this cluster's work. steps_of(job) gives a job's whole length.
  template <int Blocks, class StepsOf, class Body>
  __device__ void for_each_segment(StepsOf steps_of, Body body) const {
    const auto clusters = static_cast<int>(gridDim.x / Blocks);
    const auto cluster = static_cast<int>(blockIdx.x / Blocks);
    const bool is_helper = cluster < helpers;
    const auto stride_in_last_wave = [&] { return is_helper ? helpers : clusters + slots(); };
    // One loop keeps the body from being compiled three times.
    for (int index = cluster;; index += index < whole_jobs ? clusters : stride_in_last_wave()) {
      const int slot = index - whole_jobs;
      if (slot >= (is_helper ? slots() : helpers + split_jobs)) return;
      const int job = slot < 0 ? index : whole_jobs + (is_helper ? slot % split_jobs : slot - helpers);
      Segment segment{job, 0, steps_of(job), -1, 0};
      if (slot >= 0 && is_helper) {
        segment = {job, segment.steps - (((slot / split_jobs) + 1) * part_steps), part_steps, slot, 0};
      } else if (slot >= 0) {
        segment = {job, 0, segment.steps - (parts * part_steps), -1, parts};
      }
      body(segment);
    }
  }
};

/// The memory through which each warp of a helper hands `Vectors` 16-byte vectors for each lane to the owner's.
template <int Vectors, int Blocks>
struct PartialSums {
  static constexpr int64_t warp_vectors = (Vectors + 1) * warp_threads;  // The last 32 hold a flag.
  static constexpr int64_t slot_bytes = Blocks * 2 * warpgroup_warps * warp_vectors * sizeof(uint4);

  uint4* memory;
  /// A flag says "written" by holding this random number, so the memory needs no clearing. The reader lowers the flag
  /// again, since a graph's replays share the number.
  uint64_t ticket;

  /// Returns where this thread's vector 0 lies. The next are each warp_threads further on.
  __device__ uint4* place_of(int slot) const { return of_warp(slot) + (threadIdx.x % warp_threads); }

  __device__ void publish(int slot) const {
    __syncwarp();
    if (threadIdx.x % warp_threads == 0)
      asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flag_of(slot)), "l"(ticket) : "memory");
  }

  __device__ void await(int slot) const {
    for (uint64_t found = ~ticket; found != ticket;)
      asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(found) : "l"(flag_of(slot)) : "memory");
    __syncwarp();
    if (threadIdx.x % warp_threads == 0) *flag_of(slot) = {};
  }

 private:
  __device__ uint4* of_warp(int slot) const {
    const int block = (slot * Blocks) + static_cast<int>(blockIdx.x % Blocks);
    return memory + (((block * 2 * warpgroup_warps) + warp_in_block()) * warp_vectors);
  }
  __device__ uint4* flag_of(int slot) const { return of_warp(slot) + (Vectors * warp_threads); }
};

}  // namespace upslope::cuda::hopper
