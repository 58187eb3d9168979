#pragma once

#include "upslope/core/kernel_table.h"
#include "upslope/core/op_attributes.h"

namespace upslope::cpu {

void add_elementwise_kernels(KernelTable& table);
void add_norm_kernels(KernelTable& table);
void add_product_kernels(KernelTable& table);
void add_attention_kernels(KernelTable& table);
void add_block_choice_kernels(KernelTable& table);
void add_expert_kernels(KernelTable& table);
void add_quantized_kernels(KernelTable& table);

}  // namespace upslope::cpu
