#include <algorithm>

#include "cann_emulator/base/arithmetic.h"

using namespace cann_emulator;

namespace {

/// The shape of x's statistics: ones in place of its last axes, which must be `normalised`.
Shape statistics_shape(const View& x, std::string_view name, const Shape& normalised) {
  check(!normalised.empty() && normalised.size() <= x.shape.size() &&
            std::equal(normalised.rbegin(), normalised.rend(), x.shape.rbegin()),
        name, " is ", normalised, ", but must match the last axes of ", x.name, " ", x.shape);
  check(product(normalised) > 0, name, " must not be empty");
  Shape shape = x.shape;
  std::fill_n(shape.rbegin(), normalised.size(), 1);
  return shape;
}

Types own_or_float32(const View& x) { return only(x.type) | only(ACL_FLOAT); }

}  // namespace

aclnnStatus aclnnLayerNormGetWorkspaceSize(const aclTensor* input, const aclIntArray* shape, const aclTensor* weight,
                                           const aclTensor* bias, double epsilon, aclTensor* out, aclTensor* mean,
                                           aclTensor* rstd, uint64_t* size, aclOpExecutor** executor) {
  return prepare("aclnnLayerNorm", size, executor, [&](Call& call) -> Work {
    const View x = call.input("input", input);
    const Shape normalised = call.array("normalizedShape", shape);
    const Shape reduced = statistics_shape(x, "normalizedShape", normalised);
    // The page wants the statistics in the input's type. The vendor's source and its PyTorch port allow float32 too.
    const Rule optional{.types = own_or_float32(x), .optional = true};
    const View w = call.input("weight", weight, optional);
    const View b = call.input("bias", bias, w ? Rule{.types = only(w.type), .optional = true} : optional);
    check_shape(w, normalised);
    check_shape(b, normalised);
    const View y = call.output("out", out, x.shape, {.types = only(x.type)});
    const View means = call.output("meanOut", mean, reduced, optional);
    const View rstds = call.output("rstdOut", rstd, reduced, optional);
    call.reserve(8 * product(normalised));
    return [=] {
      auto values = read(x);
      const RowStatistics statistics = normalise(values, product(normalised), true, epsilon, w, b);
      write(y, values);
      if (means) write(means, statistics.mean);
      if (rstds) write(rstds, statistics.rstd);
    };
  });
}
CANN_SECOND_PHASE(aclnnLayerNorm)

aclnnStatus aclnnGroupNormGetWorkspaceSize(const aclTensor* self, const aclTensor* gamma, const aclTensor* beta,
                                           int64_t batch, int64_t channels, int64_t pixels, int64_t groups,
                                           double epsilon, aclTensor* out, aclTensor* mean, aclTensor* rstd,
                                           uint64_t* size, aclOpExecutor** executor) {
  return prepare("aclnnGroupNorm", size, executor, [&](Call& call) -> Work {
    const View x = call.input("self", self, {.min_rank = 2});
    check(x.shape[0] == batch && x.shape[1] == channels && x.count() == batch * channels * pixels, "self is ", x.shape,
          ", which N, C and HxW do not describe");
    check(groups > 0 && channels % groups == 0, "group must divide C");
    check(epsilon > 0, "eps must be positive");
    const Rule same{.types = only(x.type)};
    const View w = call.input("gamma", gamma, same);
    const View b = call.input("beta", beta, same);
    check_shape(w, {channels});
    check_shape(b, {channels});
    const View y = call.output("out", out, x.shape, same);
    const View means = call.output("meanOut", mean, {batch, groups}, same);
    const View rstds = call.output("rstdOut", rstd, {batch, groups}, same);
    return [=] {
      auto values = read(x);
      const RowStatistics statistics = normalise(values, channels / groups * pixels, true, epsilon, {}, {});
      const auto weights = read(w);
      const auto biases = read(b);
      for (int64_t i = 0; i < x.count(); ++i) {
        values[i] = (values[i] * weights[i / pixels % channels]) + biases[i / pixels % channels];
      }
      write(y, values);
      write(means, statistics.mean);
      write(rstds, statistics.rstd);
    };
  });
}
CANN_SECOND_PHASE(aclnnGroupNorm)

aclnnStatus aclnnRmsNormGetWorkspaceSize(const aclTensor* input, const aclTensor* gamma, double epsilon,
                                         const aclTensor* out, const aclTensor* rstd, uint64_t* size,
                                         aclOpExecutor** executor) {
  return prepare("aclnnRmsNorm", size, executor, [&](Call& call) -> Work {
    const View x = call.input("x", input);
    const View w = call.input("gamma", gamma, {.types = own_or_float32(x)});
    const Shape reduced = statistics_shape(x, "gamma", w.shape);
    const View y = call.output("yOut", out, x.shape, {.types = only(x.type), .strided = false});
    const View rstds = call.output("rstdOut", rstd, reduced, {.types = only(ACL_FLOAT), .strided = false});
    call.reserve(256);
    return [=] {
      auto values = read(x);
      write(rstds, normalise(values, w.count(), false, epsilon, w, {}).rstd);
      write(y, values);
    };
  });
}
CANN_SECOND_PHASE(aclnnRmsNorm)
