#pragma once

#include "upslope/core/expert_attributes.h"
#include "upslope/core/kernel_table.h"

namespace upslope::cuda {

bool expert_product(const op::ExpertProduct& op, const Tensor& x, const Tensor& scales, const Tensor& ends,
                    const Tensor& y);

void add_expert_kernels(KernelTable& table);

}  // namespace upslope::cuda
