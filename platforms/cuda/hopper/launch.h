#pragma once

#include <cuda.h>

#include "upslope/core/kernel_table.h"

namespace upslope::cuda::hopper {

/// Makes the TMA descriptor of a 16-bit or 8-bit tensor. A box's last axis is one swizzled row of 64 or 128 bytes, and
/// out-of-bounds elements read as zero.
CUtensorMap make_tensor_map(const Tensor& x, const Shape& box);

struct Grid {
  int threads;
  int cluster_blocks;
  uint32_t shared_bytes;
  int jobs;
};

/// Returns how many of the kernel's clusters fit the current device at once.
int resident_clusters(const void* kernel, const Grid& grid);

/// Starts as many clusters as fit the card at once, and no more than the jobs. The kernel takes `problem` by value.
void launch_persistent(const void* kernel, const Grid& grid, const void* problem, const Tensor& y);

void add_attention(KernelTable& table);
void add_attention_backward(KernelTable& table);
void add_convolution(KernelTable& table);
void add_expert_product(KernelTable& table);
void add_fp8_cast(KernelTable& table);
void add_fp8_product(KernelTable& table);

}  // namespace upslope::cuda::hopper
