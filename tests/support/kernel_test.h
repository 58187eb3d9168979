#pragma once

#include <functional>
#include <set>

#include "support/device_test.h"

namespace upslope::test {

using Tensors = std::vector<Tensor>;

/// The platforms with real cards, in fp32 and bf16: npu counts only where a real CANN is set up.
std::vector<Target> card_targets();

/// Returns the result of `forward`, followed by the gradients of the `watched` tensors, where dy is the result's.
Tensors differentiate(const std::function<Tensor()>& forward, const Tensors& watched, const Tensor& dy);

/// Compares a device's kernels with the same ops' composed fallbacks, which run on the CPU in fp32.
class KernelTest : public DeviceTest {
 protected:
  using Work = std::function<Tensors(const Tensors&)>;

  /// Runs `work` on the device and on the CPU with the same inputs, any of which may be absent. It also compares the
  /// gradients of the first result with respect to the first `differentiated` inputs.
  void compare(const Tensors& inputs, const Work& work, size_t differentiated = 0);

  /// Fails if kernels are `promised`, the device is cuda, and the last comparison ran a composed fallback.
  testing::AssertionResult ran_kernels(bool promised = true) const;

  /// Random values with `gap` NaNs on each side of each row. A gap of 8 keeps rows aligned, and an odd one does not.
  Tensor spaced(const Shape& shape, int64_t gap, double spread = 1, double centre = 0);

  /// Memory for a result like `x`, laid out in the same way.
  static Tensor place_like(const Tensor& x, int64_t gap);
  /// Fails if anything was written between the rows of a tensor from place_like.
  static testing::AssertionResult has_clean_gaps(const Tensor& place, int64_t gap);

  /// The relative error allowed. In 16 bits it is four roundings, since a gradient also carries the result's error.
  static double bound();

 private:
  std::set<std::string> composed_;
};

}  // namespace upslope::test
