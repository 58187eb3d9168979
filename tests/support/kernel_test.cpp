#include "support/kernel_test.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "upslope/core/copy.h"
#include "upslope/core/environment.h"
#include "upslope/core/platform.h"
#include "upslope/ops/tape.h"

namespace upslope::test {
namespace {

struct AlwaysComposed final : Observer {
  bool wants_composed(const Call& /*call*/) const override { return true; }
};

struct ComposedNames final : Observer {
  std::set<std::string> names;

  void end(const Call& call, Device& /*device*/, bool composed) override {
    if (composed) names.emplace(call.name);
  }
};

/// Returns the work's results, followed by the gradients of its inputs.
Tensors results_and_gradients(const Tensors& inputs, const std::function<Tensors(const Tensors&)>& work,
                              size_t differentiated, const std::function<Tensor(const Tensor&)>& gradient_of) {
  if (differentiated == 0) return work(inputs);
  Tape tape;
  for (size_t i = 0; i < differentiated; ++i) {
    if (inputs[i]) tape.watch(inputs[i]);
  }
  Tensors results;
  {
    const Tape::Recording recording(tape);
    results = work(inputs);
  }
  Tape::seed(tape.mark(results[0]), gradient_of(results[0]));
  tape.run_backward();
  for (size_t i = 0; i < differentiated; ++i) {
    results.push_back(inputs[i] ? Tape::take_gradient(tape.mark(inputs[i])) : Tensor());
  }
  return results;
}

Tensor widened_on_cpu(const Tensor& x) { return x ? Tensor::from_host(x.to_host(), x.shape(), open_device("cpu")) : x; }

}  // namespace

Tensors differentiate(const std::function<Tensor()>& forward, const Tensors& watched, const Tensor& dy) {
  const auto work = [&](const Tensors& /*inputs*/) { return Tensors{forward()}; };
  return results_and_gradients(watched, work, watched.size(), [&](const Tensor& /*y*/) { return dy; });
}

std::vector<Target> card_targets() {
  const std::string cann(environment("ASCEND_HOME_PATH"));
  const bool is_emulated = cann.empty() || cann.find("cann_emulator") != std::string::npos;
  std::vector<Target> cards = targets(false);
  std::erase_if(cards, [&](const Target& target) {
    return target.dtype == DType::f16 || target.platform == "cpu" || (target.platform == "npu" && is_emulated);
  });
  return cards;
}

void KernelTest::compare(const Tensors& inputs, const Work& work, size_t differentiated) {
  Tensors wide;
  for (const Tensor& x : inputs) wide.push_back(widened_on_cpu(x));  // first, since the work may be in place
  Tensor dy;
  Tensors results;
  {
    ComposedNames seen;  // NOLINT(misc-const-correctness): dispatch writes to it
    results = results_and_gradients(inputs, work, differentiated, [&](const Tensor& y) {
      const Tensor gradient = random(y.shape(), 1, 0, y.dtype());
      dy = widened_on_cpu(gradient);
      return gradient;
    });
    composed_ = seen.names;
  }
  const AlwaysComposed composed;
  const Tensors right = results_and_gradients(wide, work, differentiated, [&](const Tensor& /*y*/) { return dy; });
  for (size_t i = 0; i < right.size(); ++i) {
    EXPECT_EQ(results[i].shape(), right[i].shape());
    EXPECT_LE(relative_error(values_of(results[i]), values_of(right[i])), bound())
        << fmt::format("result {} of {}, {} {}", i, right.size(), results[i].dtype(), results[i].shape());
  }
}

testing::AssertionResult KernelTest::ran_kernels(bool promised) const {
  if (!promised || GetParam().platform != "cuda" || composed_.empty()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << fmt::format("these ran composed: {}", composed_);
}

Tensor KernelTest::spaced(const Shape& shape, int64_t gap, double spread, double centre) {
  const Tensor x = random(shape, spread, centre);
  return gap == 0 ? x : with_gaps(x, gap);
}

Tensor KernelTest::place_like(const Tensor& x, int64_t gap) {
  const Tensor wide({x.shape().with(-1, x.size(-1) + (2 * gap)), x.dtype()}, x.device());
  fill(wide, NAN);
  return wide.narrow(-1, gap, x.size(-1));
}

testing::AssertionResult KernelTest::has_clean_gaps(const Tensor& place, int64_t gap) {
  if (gap == 0 || place.count() == 0) return testing::AssertionSuccess();
  for (const int64_t start : {-gap, place.size(-1)}) {
    const Exact beside = values_of(place.strided(place.shape().with(-1, gap), place.strides(), place.offset() + start));
    if (!std::ranges::all_of(beside, [](double value) { return std::isnan(value); })) {
      return testing::AssertionFailure() << fmt::format("something was written beside {}", place.shape());
    }
  }
  return testing::AssertionSuccess();
}

double KernelTest::bound() {
  if (dtype() == DType::f32) return 1e-5;
  return dtype() == DType::bf16 ? 0x1p-7 : 0x1p-10;
}

}  // namespace upslope::test
