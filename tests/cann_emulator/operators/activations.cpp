#include <cmath>
#include <numbers>

#include "cann_emulator/base/arithmetic.h"
#include "cann_emulator/operators/pointwise.h"

using namespace cann_emulator;

namespace {

Work activation(Call& call, const aclTensor* self, const aclTensor* out, float (*function)(float)) {
  const View x = call.input("self", self);
  const View y = call.output("out", out, x.shape, {.types = only(x.type)});
  return [=] { apply_to_elements<float>(y, x.type, function, x); };
}

float silu(float x) { return x / (1 + std::exp(-x)); }

float gelu_erf(float x) { return x * std::erfc(-x / std::numbers::sqrt2_v<float>) / 2; }

// (1 + tanh(u)) / 2 is the logistic function of 2u.
float gelu_tanh(float x) {
  constexpr float root = std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  return x / (1 + std::exp(-2 * root * (x + 0.044715F * x * x * x)));
}

}  // namespace

aclnnStatus aclnnSiluGetWorkspaceSize(const aclTensor* self, aclTensor* out, uint64_t* size, aclOpExecutor** executor) {
  return prepare("aclnnSilu", size, executor, [&](Call& call) { return activation(call, self, out, silu); });
}
CANN_SECOND_PHASE(aclnnSilu)

aclnnStatus aclnnGeluV2GetWorkspaceSize(const aclTensor* self, int64_t approximate, aclTensor* out, uint64_t* size,
                                        aclOpExecutor** executor) {
  return prepare("aclnnGeluV2", size, executor, [&](Call& call) {
    check(approximate == 0 || approximate == 1, "approximate is ", approximate, ", but must be 0 or 1");
    return activation(call, self, out, approximate == 0 ? gelu_erf : gelu_tanh);
  });
}
CANN_SECOND_PHASE(aclnnGeluV2)

aclnnStatus aclnnSoftmaxGetWorkspaceSize(const aclTensor* self, int64_t axis, aclTensor* out, uint64_t* size,
                                         aclOpExecutor** executor) {
  return prepare("aclnnSoftmax", size, executor, [&](Call& call) -> Work {
    const View given = call.input("self", self);
    const int64_t along = check_axis(given, axis);
    const auto as_rows = [&](const View& view) {
      return view.rank() == 0 ? view.expanded({1}) : view.transposed(along, view.rank() - 1);
    };
    return [x = as_rows(given), y = as_rows(call.output("out", out, given.shape))] {
      auto values = read(x);
      const int64_t width = x.shape.back();
      for (int64_t start = 0; start < x.count(); start += width) softmax(std::span(values).subspan(start, width));
      round_to(x.type, values);
      write(y, values);
    };
  });
}
CANN_SECOND_PHASE(aclnnSoftmax)
