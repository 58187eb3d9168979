#pragma once

// Split-K for a persistent GEMM's last wave. The pairs that it would leave idle take the end of the others' K, and
// hand them their partial sums. A tile's owner adds those in a fixed order, so the result is deterministic.

#include <algorithm>

#include "cuda/hopper/pipeline.cuh"

namespace upslope::cuda::hopper {

/// A pair's steps of one job.
struct Segment {
  int job;
  int first_step;
  int steps;
  int slot;      // A helper's sums go here, and an owner's incoming ones lie in the slots from here on.
  int incoming;  // The number of partial sums that an owner adds.

  __device__ bool is_partial() const { return first_step > 0; }
};

/// The ends of the split jobs are laid one after another, and cut into a run for each helper, as in Stream-K (Osama et
/// al. 2023).
struct SplitK {
  static constexpr int handover_steps = 4;  // Storing or adding partial sums takes as long as this many steps.

  int whole_jobs;  // These come first, and are not split.
  int split_jobs;
  int end_steps;  // The steps of each split job that helpers take.
  int run_steps;
  int parts;    // The most partial sums that a job has.
  int helpers;  // These are the first pairs. The card starts them first, so no owner can keep them from running.

  static SplitK of(int jobs, int steps, int pairs) {
    const int rest = jobs % pairs;
    if (rest == 0) return {jobs};
    const int idle = pairs - rest;
    const auto cut = [&](int end, int64_t run, int parts) -> SplitK {
      if (end <= parts * handover_steps) return {jobs};
      return {jobs - rest, rest, end, static_cast<int>(run), parts, static_cast<int>(divide_up(rest * end, run))};
    };
    // Runs that keep to the jobs' bounds need fewer handovers, but may leave helpers idle.
    const int parts = std::clamp(idle / rest, 1, 3);
    const auto each = static_cast<int>(divide_up(rest, idle));
    const int part_steps = (steps - (each * handover_steps)) / (each + parts);
    const SplitK aligned = cut(parts * part_steps, each * part_steps, parts);
    if (each == 1) return aligned;
    const int end = (steps - ((each + 1) * handover_steps)) * idle / pairs;
    const SplitK even = cut(end, divide_up(rest * end, idle), 2);
    return even.saved_steps() > aligned.saved_steps() ? even : aligned;
  }

  int saved_steps() const { return end_steps - (parts * handover_steps); }

  /// Returns the time that all jobs take, as a multiple of one's.
  double waves(int steps, int pairs) const {
    return static_cast<double>(divide_up(whole_jobs + split_jobs, pairs)) -
           (static_cast<double>(saved_steps()) / steps);
  }

  /// The sums of helper h for the jth split job lie in slot h + j.
  int slots() const { return helpers + split_jobs; }

  /// Calls body(segment) for all of this pair's work. steps_of(job) gives a job's whole length.
  template <class StepsOf, class Body>
  __device__ void for_each_segment(int pair, int pairs, StepsOf steps_of, Body body) const {
    // One loop keeps the body from being compiled three times.
    for (int job = pair, turn = 0;; job += pairs) {
      const Segment segment = job < whole_jobs ? Segment{job, 0, steps_of(job)} : in_last_wave(pair, turn++, steps_of);
      if (segment.steps <= 0) return;
      body(segment);
    }
  }

 private:
  /// Returns a segment without steps once the pair has no more.
  template <class StepsOf>
  __device__ Segment in_last_wave(int pair, int turn, StepsOf steps_of) const {
    if (const int own = pair - helpers; own >= 0) {
      if (turn > 0 || own >= split_jobs) return {};
      const int first = own * end_steps / run_steps;
      const int last = (((own + 1) * end_steps) - 1) / run_steps;
      return {whole_jobs + own, 0, steps_of(whole_jobs + own) - end_steps, first + own, last - first + 1};
    }
    // A helper takes its last job first. Then all are at about the same depth, and share their operands in L2.
    const int run_end = min((pair + 1) * run_steps, split_jobs * end_steps);
    const int helped = ((run_end - 1) / end_steps) - turn;
    const int from = max((pair * run_steps) - (helped * end_steps), 0);
    const int to = min(run_end - (helped * end_steps), end_steps);
    return {whole_jobs + helped, steps_of(whole_jobs + helped) - end_steps + from, to - from, pair + helped};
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
