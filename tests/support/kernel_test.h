#pragma once

#include <functional>
#include <set>

#include "support/device_test.h"

namespace upslope::test {

using Tensors = std::vector<Tensor>;

/// The platforms with real cards, in fp32 and bf16: npu counts only where a real CANN is set up.
std::vector<Target> card_targets();

/// Compares what a device makes of some ops with their composed forms on the CPU, in fp32.
class KernelTest : public DeviceTest {
 protected:
  using Work = std::function<Tensors(const Tensors&)>;

  /// Both sides get the same floating inputs, any of which may be absent. The first `differentiated` inputs' gradients
  /// through the first result are compared too.
  void compare(const Tensors& inputs, const Work& work, size_t differentiated = 0);

  /// Where it is `promised`, that the last comparison ran nothing composed on a cuda device.
  testing::AssertionResult ran_kernels(bool promised = true) const;

  /// Random values with `gap` NaNs on each side of each row. A gap of 8 keeps rows aligned, and an odd one does not.
  Tensor spaced(const Shape& shape, int64_t gap, double spread = 1, double centre = 0);

  /// Memory for a result like `x`, laid out in the same way.
  static Tensor place_like(const Tensor& x, int64_t gap);
  /// That nothing was written between the rows of such a place.
  static testing::AssertionResult has_clean_gaps(const Tensor& place, int64_t gap);

  /// In 16 bits, four times the error of one rounding: a gradient also bears that of the result.
  static double bound();

 private:
  std::set<std::string> composed_;
};

}  // namespace upslope::test
