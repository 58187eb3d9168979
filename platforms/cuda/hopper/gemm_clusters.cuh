#pragma once

// Which blocks of a GEMM share their operands by multicast.
//
// A pair of blocks takes each job, and shares the weight. At the card's power limit, reads from L2 cost time even when
// they are hidden. So a long GEMM runs in clusters of four pairs, whose jobs form a square and which read half as much.
// Such clusters do not fill every GPC, so a second launch puts lone pairs on the remaining SMs.

#include "cuda/hopper/pipeline.cuh"

namespace upslope::cuda::hopper::gemm {

constexpr int pair_blocks = 2;
constexpr int square_pairs = 4;
constexpr int square_blocks = square_pairs * pair_blocks;

/// The pairs of both launches. Those in squares come first.
struct Pairs {
  int count;
  int first;        // The first one of this launch.
  int square_jobs;  // The waves up to this job are taken in squares. In later ones, all pairs work alone.

  __device__ int own() const { return first + static_cast<int>(blockIdx.x / pair_blocks); }
  __device__ bool are_in_squares() const { return first == 0 && square_jobs > 0; }

  /// A wave may begin in the middle of a square, so the lone pairs take those jobs.
  __device__ int aligned(int job) const {
    if (job >= square_jobs) return job;
    const int wave = job - own();
    const int place = own() + (-wave & (square_pairs - 1));
    return wave + (place < count ? place : place - count);
  }
};

/// The boxes of an operand's tile that a block loads, and a mask of the blocks that get them.
struct Boxes {
  int first;
  int count;
  uint16_t blocks;
};

/// How a block shares a job's tiles. In a square, blocks 0 to 3 lie one above the other, and 4 to 7 beside them.
class Sharing {
 public:
  __device__ Sharing(const Pairs& pairs, int job)
      : block_(static_cast<int>(blockIdx.x) & (pairs.are_in_squares() ? square_blocks - 1 : pair_blocks - 1)),
        signalled_(signalled_blocks(pairs)),
        is_square_(pairs.are_in_squares() && job < pairs.square_jobs) {}

  /// A stage is empty once this many blocks have released it.
  __device__ static int signalled_blocks(const Pairs& pairs) { return pairs.are_in_squares() ? 5 : pair_blocks; }

  __device__ Boxes of_x() const {
    return is_square_ ? Boxes{block_ / 4, 1, mask(0x11, block_ % 4)} : Boxes{0, 2, mask(1, block_)};
  }

  __device__ Boxes of_weight(bool is_alone) const {
    if (is_square_) return {block_ % 4, 1, mask(0xf, block_ & 4)};
    return is_alone ? Boxes{0, 4, mask(1, block_)} : Boxes{block_ % 2 * 2, 2, mask(0b11, block_ & 6)};
  }

  /// Returns the block that this lane tells when a stage is free, or -1. Those are the blocks that load into this one.
  /// A pair that has left its square makes up the count within itself.
  __device__ int block_to_signal() const {
    if (lane() >= signalled_) return -1;
    return block_ ^ (is_square_ ? lane() : lane() % pair_blocks);
  }

 private:
  __device__ static uint16_t mask(unsigned blocks, int first) { return static_cast<uint16_t>(blocks << first); }

  int block_;
  int signalled_;
  bool is_square_;
};

}  // namespace upslope::cuda::hopper::gemm
