#include "cann_emulator/operators/quantized.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

using namespace cann_emulator;

namespace {

void check_factor(const View& view) {
  check(view.is_contiguous() || view.transposed(0, 1).is_contiguous(), view.name, " must be contiguous or transposed");
  check(view.shape[view.is_contiguous() ? 1 : 0] <= 65535, view.name, " has a last axis above 65535");
}

/// Quantises a row in place, and returns its scale.
float quantize_row(std::span<float> row, aclDataType type) {
  float step = 0;
  for (const float value : row)
    if (std::abs(value) > step || std::isnan(value)) step = std::abs(value);
  step /= type == ACL_INT8 ? 127 : 448;
  for (float& value : row) {
    value = std::isnormal(step) ? value / step : 0;
    if (type == ACL_INT8) value = std::nearbyint(value);
  }
  return step;
}

}  // namespace

void cann_emulator::write_quantized(std::vector<float> values, const View& codes, const View& scales) {
  const int64_t width = codes.shape.back();
  std::vector<float> steps(scales.count());
  for (size_t i = 0; i < steps.size(); ++i)
    steps[i] = quantize_row(std::span(values).subspan(i * width, width), codes.type);
  write(codes, values);
  write(scales, steps);
}

Work QuantizedProduct::describe(Call& call) const {
  Rule rule{.types = types, .min_rank = 2, .max_rank = 2, .empty = false, .in_place = false, .transposed = true};
  const View left = call.input("x1", x1, rule);
  rule.types = only(left.type);
  rule.fractal = is_fractal;
  const View right = call.input("x2", x2, rule);
  check_factor(left);
  check_factor(right);
  check(is_fractal == (right.format == ACL_FORMAT_FRACTAL_NZ), "x2 must be in FRACTAL_NZ");
  const View rows = transposes_x1 ? left.transposed(0, 1) : left;
  const View matrix = transposes_x2 ? right : right.transposed(0, 1);
  const View columns = rows_of_weight(matrix);
  const int64_t m = rows.shape[0];
  const int64_t n = matrix.shape[0];
  const int64_t k = rows.shape[1];
  check(k == matrix.shape[1], "x1 ", left.shape, " cannot be multiplied by x2 ", right.shape);
  check(!has_unemulated, "an offset must be null unless out is int8, and groups and yScale are not emulated");

  rule = {.types = only(ACL_FLOAT), .strided = false, .in_place = false};
  const View by_column = call.input("x2Scale", column_scales, rule);
  const View by_row = call.input("x1Scale", row_scales, rule);
  const bool is_fp8 = left.type == ACL_FLOAT8_E4M3FN;
  if (!is_fp8) rule.types = floats;
  rule.optional = true;
  const View terms = call.input("bias", bias, rule);
  check_shape(by_column, {n});
  check_shape(by_row, {m});
  check_shape(terms, {n});
  const View y = call.output("out", out, {m, n}, {.types = is_fp8 ? floats : halves});
  check(!terms || terms.type == ACL_FLOAT || terms.type == y.type, "bias is ", terms.type, ", but out is ", y.type);
  call.reserve(4096);
  // For fp8, CANN 9.0's document adds the bias before the scales. Later documents add it after them.
  return [=, curve = activation] {
    const auto a = read<double>(rows);
    const auto b = read<double>(columns);
    const auto a_scales = read(by_row);
    const auto b_scales = read(by_column);
    const auto added = terms ? read(terms) : std::vector<float>(n);
    std::vector<float> values;
    for (int64_t i = 0; i < m; ++i) {
      for (int64_t j = 0; j < n; ++j) {
        const double sum = std::inner_product(&a[i * k], &a[i * k] + k, &b[j * k], is_fp8 ? double{added[j]} : 0.0);
        const float value = static_cast<float>(sum) * b_scales[j] * a_scales[i] + (is_fp8 ? 0 : added[j]);
        values.push_back(curve ? curve(value) : value);
      }
    }
    write(y, values);
  };
}

aclnnStatus aclnnDynamicQuantGetWorkspaceSize(const aclTensor* input, const aclTensor* smoothing, const aclTensor* out,
                                              const aclTensor* scale, uint64_t* size, aclOpExecutor** executor) {
  return prepare("aclnnDynamicQuant", size, executor, [&](Call& call) -> Work {
    const View x = call.input("x", input, {.types = halves, .min_rank = 2, .in_place = false});
    check(smoothing == nullptr, "smoothScales is not emulated");
    const View y = call.output("yOut", out, x.shape, {.types = only(ACL_INT8) | only(ACL_FLOAT8_E4M3FN)});
    const View scales =
        call.output("scaleOut", scale, Shape(x.shape.begin(), x.shape.end() - 1), {.types = only(ACL_FLOAT)});
    return [=] { write_quantized(read(x), y, scales); };
  });
}
CANN_SECOND_PHASE(aclnnDynamicQuant)

aclnnStatus aclnnQuantMatmulWeightNzGetWorkspaceSize(const aclTensor* x1, const aclTensor* x2,
                                                     const aclTensor* x1_scale, const aclTensor* x2_scale,
                                                     const aclTensor* y_scale, const aclTensor* x1_offset,
                                                     const aclTensor* x2_offset, const aclTensor* y_offset,
                                                     const aclTensor* bias, bool transpose_x1, bool transpose_x2,
                                                     int64_t group_size, aclTensor* out, uint64_t* size,
                                                     aclOpExecutor** executor) {
  return prepare("aclnnQuantMatmulWeightNz", size, executor, [&](Call& call) {
    const bool has_unemulated = y_scale || x1_offset || x2_offset || y_offset || group_size != 0;
    return QuantizedProduct{x1, x2, x1_scale, x2_scale, bias, out, has_unemulated, transpose_x1, transpose_x2, true}
        .describe(call);
  });
}
CANN_SECOND_PHASE(aclnnQuantMatmulWeightNz)
