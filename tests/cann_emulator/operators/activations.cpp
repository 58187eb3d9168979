#include <array>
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

double silu_slope(double x) {
  const double logistic = 1 / (1 + std::exp(-x));
  return logistic * (1 + x * (1 - logistic));
}

double gelu_erf_slope(double x) {
  const double density = std::exp(-x * x / 2) * std::numbers::inv_sqrtpi / std::numbers::sqrt2;
  return std::erfc(-x / std::numbers::sqrt2) / 2 + x * density;
}

double gelu_tanh_slope(double x) {
  constexpr double root = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  const double bent = std::tanh(root * (x + 0.044715 * x * x * x));
  return (1 + bent) / 2 + x / 2 * (1 - bent * bent) * root * (1 + 3 * 0.044715 * x * x);
}

/// The two halves of an axis.
std::array<View, 2> halves_of(View whole, int64_t axis) {
  const int64_t along = check_axis(whole, axis);
  check(whole.shape[along] % 2 == 0, whole.name, " is ", whole.shape, ", but dim must be even");
  whole.shape[along] /= 2;
  View second = whole;
  second.offset += whole.shape[along] * whole.strides[along];
  return {whole, second};
}

/// With `axis` last.
View rows_along(const View& view, int64_t axis) {
  return view.rank() == 0 ? view.expanded({1}) : view.transposed(axis, view.rank() - 1);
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
    return [x = rows_along(given, along), y = rows_along(call.output("out", out, given.shape), along)] {
      auto values = read(x);
      const int64_t width = x.shape.back();
      for (int64_t start = 0; start < x.count(); start += width) softmax(std::span(values).subspan(start, width));
      round_to(x.type, values);
      write(y, values);
    };
  });
}
CANN_SECOND_PHASE(aclnnSoftmax)

aclnnStatus aclnnSoftmaxBackwardGetWorkspaceSize(const aclTensor* gradient, const aclTensor* output, int64_t axis,
                                                 aclTensor* out, uint64_t* size, aclOpExecutor** executor) {
  return prepare("aclnnSoftmaxBackward", size, executor, [&](Call& call) -> Work {
    const View given = call.input("gradOutput", gradient);
    const View shares = call.input("output", output, {.types = only(given.type)});
    check_shape(shares, given.shape);
    const int64_t along = check_axis(given, axis);
    const View result = call.output("out", out, given.shape);
    return [dy = rows_along(given, along), y = rows_along(shares, along), dx = rows_along(result, along)] {
      auto values = read<double>(dy);
      const auto weights = read(y);
      const int64_t width = y.shape.back();
      for (int64_t start = 0; start < y.count(); start += width) {
        double mean = 0;
        for (int64_t i = start; i < start + width; ++i) mean += values[i] * weights[i];
        for (int64_t i = start; i < start + width; ++i) values[i] = (values[i] - mean) * weights[i];
      }
      round_to(dy.type, values);
      write(dx, values);
    };
  });
}
CANN_SECOND_PHASE(aclnnSoftmaxBackward)

aclnnStatus aclnnSiluBackwardGetWorkspaceSize(const aclTensor* gradient, const aclTensor* self, aclTensor* out,
                                              uint64_t* size, aclOpExecutor** executor) {
  return prepare("aclnnSiluBackward", size, executor, [&](Call& call) {
    const View x = call.input("self", self, {.min_rank = 1});
    const View dy = call.input("gradOutput", gradient, {.types = only(x.type)});
    check_shape(dy, x.shape);
    const View dx = call.output("gradInput", out, x.shape, {.types = only(x.type)});
    return pointwise(dx, x.type, [](double given, double a) { return given * silu_slope(a); }, dy, x);
  });
}
CANN_SECOND_PHASE(aclnnSiluBackward)

aclnnStatus aclnnGeluBackwardV2GetWorkspaceSize(
    const aclTensor* gradient, const aclTensor* self,
    char* approximate,  // NOLINT(readability-non-const-parameter): the vendor's signature
    aclTensor* out, uint64_t* size, aclOpExecutor** executor) {
  return prepare("aclnnGeluBackwardV2", size, executor, [&](Call& call) {
    require_before_950();
    if (!approximate) refuse(code::null_argument, "approximate is null");
    const std::string_view form = approximate;
    check(form == "none" || form == "tanh", "approximate is ", form, ", but must be none or tanh");
    const View x = call.input("self", self);
    const View dy = call.input("gradOutput", gradient);
    const aclDataType type = promote(x.type, dy.type);
    const View dx = call.output("gradInput", out, broadcast(x.shape, dy.shape), {.types = only(type)});
    const auto slope = form == "none" ? gelu_erf_slope : gelu_tanh_slope;
    return pointwise(dx, type, [slope](double given, double a) { return given * slope(a); }, dy, x);
  });
}
CANN_SECOND_PHASE(aclnnGeluBackwardV2)

aclnnStatus aclnnSwiGluGetWorkspaceSize(const aclTensor* input, int64_t axis, const aclTensor* out, uint64_t* size,
                                        aclOpExecutor** executor) {
  return prepare("aclnnSwiGlu", size, executor, [&](Call& call) {
    const auto [a, b] = halves_of(call.input("x", input, {.min_rank = 1, .strided = false, .in_place = false}), axis);
    const View y = call.output("out", out, a.shape, {.types = only(a.type), .strided = false});
    return pointwise(y, y.type, [](auto gate, auto other) { return silu(static_cast<float>(gate)) * other; }, a, b);
  });
}
CANN_SECOND_PHASE(aclnnSwiGlu)

aclnnStatus aclnnSwiGluGradGetWorkspaceSize(const aclTensor* gradient, const aclTensor* input, int64_t axis,
                                            const aclTensor* out, uint64_t* size, aclOpExecutor** executor) {
  return prepare("aclnnSwiGluGrad", size, executor, [&](Call& call) -> Work {
    const View x = call.input("x", input, {.min_rank = 1, .empty = false, .in_place = false});
    check(x.shape.back() * size_of(x.type) % 64 == 0, "x is ", x.shape, ", but its rows must be whole 64-byte blocks");
    const Rule plain{.types = only(x.type), .strided = false, .in_place = false};
    const View dy = call.input("yGrad", gradient, plain);
    const std::array<View, 2> parts = halves_of(x, axis);
    check_shape(dy, parts[0].shape);
    return [=, results = halves_of(call.output("out", out, x.shape, plain), axis)] {
      const auto of_gate = [](float given, float a, float b) { return silu_slope(a) * given * b; };
      apply_to_elements<float>(results[0], x.type, of_gate, dy, parts[0], parts[1]);
      apply_to_elements<float>(results[1], x.type, [](float given, float a) { return given * silu(a); }, dy, parts[0]);
    };
  });
}
CANN_SECOND_PHASE(aclnnSwiGluGrad)
