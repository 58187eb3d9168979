#pragma once

// Choosing among a library's kernels by timing. Only one that gives the same bits can replace the first, so neither the
// timing nor what was remembered shows in any result.

#include <functional>
#include <span>
#include <string>

#include "upslope/core/tensor.h"

namespace upslope::cuda {

/// Laid out as the dense `x`, with values whose sums show the order in which they were added.
Tensor noise_like(const Tensor& x);

/// Of candidates that each write the dense `result`: the quickest that agrees with the first, if it is clearly quicker.
int64_t quickest_alike(std::span<const int64_t> candidates, const std::function<void(int64_t)>& run,
                       const Tensor& result);

/// Choices are kept in the user's cache folder, where there is one. Empty if none is known.
std::string recalled_choice(const std::string& problem);
void remember_choice(const std::string& problem, const std::string& choice);

}  // namespace upslope::cuda
