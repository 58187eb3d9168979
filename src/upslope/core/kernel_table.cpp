#include "upslope/core/kernel_table.h"

#include <algorithm>
#include <vector>

#include "upslope/core/copy.h"

namespace upslope {

bool KernelTable::run(const Call& call) const {
  const auto found = kernels_.find(call.name);
  if (found == kernels_.end()) return false;
  const Entry& kernel = found->second;
  const auto suits = [&](const Tensor& y) { return kernel.outputs == Outputs::any_strides || !y || y.is_contiguous(); };
  if (std::ranges::all_of(call.outputs, suits)) return kernel.run(call);

  std::vector<Tensor> results;
  for (const Tensor& y : call.outputs) results.push_back(suits(y) ? y : Tensor(y.spec(), y.device()));
  Call staged = call;
  staged.outputs = results;
  if (!kernel.run(staged)) return false;
  for (size_t i = 0; i < results.size(); ++i) {
    if (!suits(call.outputs[i])) copy(results[i], call.outputs[i]);
  }
  return true;
}

}  // namespace upslope
