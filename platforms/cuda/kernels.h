#pragma once

#include "upslope/core/kernel_table.h"
#include "upslope/core/op_attributes.h"

namespace upslope::cuda {

void add_elementwise_kernels(KernelTable& table);
void add_reduction_kernels(KernelTable& table);
void add_norm_kernels(KernelTable& table);
void add_group_norm_kernels(KernelTable& table);
void add_activation_kernels(KernelTable& table);
void add_update_kernels(KernelTable& table);
void add_rotation_kernels(KernelTable& table);
void add_column_sum_kernels(KernelTable& table);
void add_norm_backward_kernels(KernelTable& table);
void add_softmax_kernels(KernelTable& table);
void add_cross_entropy_kernels(KernelTable& table);
void add_unpack_kernels(KernelTable& table);
void add_cublas_kernels(KernelTable& table);
void add_cudnn_kernels(KernelTable& table);
/// cuDNN has both passes on sm_90 and sm_100.
void add_packed_attention_kernels(KernelTable& table);
void add_block_choice_kernels(KernelTable& table);
void add_quantized_kernels(KernelTable& table, bool has_fp8);

namespace ampere {
/// 8-bit and sparse attention, on the instructions that every card has.
void add_attention(KernelTable& table);
}  // namespace ampere

/// Kernels for sm_90a alone. What they decline goes to the portable ones.
void add_hopper_kernels(KernelTable& table);

namespace hopper {
/// One kernel serves every op that is a GEMM with an epilogue. These return false for any other op, and where
/// cuBLASLt is faster.
bool run_linear(const Call& call);
bool run_linears(const Call& one, const Call& other);
}  // namespace hopper

}  // namespace upslope::cuda
