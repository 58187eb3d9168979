#pragma once

// 8-bit and sparse attention on mma.sync, for 16-bit heads of 128 or 64.

#include "cuda/attention_ranges.cuh"

namespace upslope::cuda::ampere {

constexpr op::Blocks sparse_blocks{256, 128};

/// The tensors of op::LossyAttention or op::SparseAttention. All heads have aligned rows.
struct Arguments {
  float scale;
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor y;
  ResultScales scales;
  Tensor centre;  // With this, the products are in 8 bits, and it is subtracted from the keys.

  // These are absent in dense attention.
  Tensor kept{};  // contiguous
  Tensor key_means{};

  // If another kernel has attended to the kept blocks, these are its results, and only the means remain to be added.
  Tensor partial{};  // This is bf16, and may be y.
  Tensor log_sum_exp{};
};

/// With both `centre` and `partial`, scales.of_values must have been raised already.
void attend(const Arguments& arguments);

}  // namespace upslope::cuda::ampere
