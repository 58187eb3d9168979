// int8 with a scale for each token. The other forms of these operators are not emulated.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "cann_emulator/base/call.h"

using namespace cann_emulator;

namespace {

constexpr Types halves = only(ACL_FLOAT16) | only(ACL_BF16);

}  // namespace

aclnnStatus aclnnDynamicQuantGetWorkspaceSize(const aclTensor* input, const aclTensor* smoothing, const aclTensor* out,
                                              const aclTensor* scale, uint64_t* size, aclOpExecutor** executor) {
  return prepare("aclnnDynamicQuant", size, executor, [&](Call& call) -> Work {
    const View x = call.input("x", input, {.types = halves, .min_rank = 2, .in_place = false});
    check(smoothing == nullptr, "smoothScales is not emulated");
    const View y = call.output("yOut", out, x.shape, {.types = only(ACL_INT8)});
    const View scales =
        call.output("scaleOut", scale, Shape(x.shape.begin(), x.shape.end() - 1), {.types = only(ACL_FLOAT)});
    return [=] {
      auto values = read(x);
      std::vector<float> steps(scales.count());
      for (size_t i = 0; i < steps.size(); ++i) {
        const auto row = std::span(values).subspan(i * x.shape.back(), x.shape.back());
        for (const float value : row)
          if (std::abs(value) > steps[i] || std::isnan(value)) steps[i] = std::abs(value);
        steps[i] /= 127;
        for (float& value : row) value = std::isnormal(steps[i]) ? std::nearbyint(value / steps[i]) : 0;
      }
      write(y, values);
      write(scales, steps);
    };
  });
}
CANN_SECOND_PHASE(aclnnDynamicQuant)

aclnnStatus aclnnQuantMatmulV4GetWorkspaceSize(const aclTensor* x1, const aclTensor* x2, const aclTensor* scale,
                                               const aclTensor* offset, const aclTensor* token_scale,
                                               const aclTensor* bias, bool transpose_x1, bool transpose_x2,
                                               const aclTensor* out, uint64_t* size, aclOpExecutor** executor) {
  return prepare("aclnnQuantMatmulV4", size, executor, [&](Call& call) -> Work {
    Rule rule{
        .types = only(ACL_INT8), .min_rank = 2, .max_rank = 2, .strided = false, .empty = false, .in_place = false};
    const View left = call.input("x1", x1, rule);
    const View right = call.input("x2", x2, rule);
    const View rows = transpose_x1 ? left.transposed(0, 1) : left;
    const View columns = transpose_x2 ? right : right.transposed(0, 1);
    const int64_t m = rows.shape[0];
    const int64_t n = columns.shape[0];
    const int64_t k = rows.shape[1];
    check(k == columns.shape[1], "x1 ", left.shape, " cannot be multiplied by x2 ", right.shape);
    check(offset == nullptr, "offset must be null unless out is int8");

    rule = {.types = only(ACL_FLOAT), .strided = false, .in_place = false};
    const View column_scales = call.input("scale", scale, rule);
    const View row_scales = call.input("pertokenScale", token_scale, rule);
    rule.types = floats;
    rule.optional = true;
    const View terms = call.input("bias", bias, rule);
    check_shape(column_scales, {n});
    check_shape(row_scales, {m});
    check_shape(terms, {n});
    const View y = call.output("out", out, {m, n}, {.types = halves});
    check(!terms || terms.type == ACL_FLOAT || terms.type == y.type, "bias is ", terms.type, ", but out is ", y.type);
    call.reserve(4096);
    return [=] {
      const auto a = read<double>(rows);
      const auto b = read<double>(columns);
      const auto a_scales = read(row_scales);
      const auto b_scales = read(column_scales);
      const auto added = terms ? read(terms) : std::vector<float>(n);
      std::vector<float> values;
      for (int64_t i = 0; i < m; ++i) {
        for (int64_t j = 0; j < n; ++j) {
          const double sum = std::inner_product(&a[i * k], &a[i * k] + k, &b[j * k], 0.0);
          values.push_back(static_cast<float>(sum) * b_scales[j] * a_scales[i] + added[j]);
        }
      }
      write(y, values);
    };
  });
}
CANN_SECOND_PHASE(aclnnQuantMatmulV4)
