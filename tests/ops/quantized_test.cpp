#include "upslope/ops/quantized.h"

#include <algorithm>

#include "support/quantized.h"
#include "upslope/core/copy.h"
#include "upslope/core/cross_check.h"
#include "upslope/core/platform.h"
#include "upslope/core/shape_device.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/norm.h"
#include "upslope/ops/reduce.h"

namespace upslope::test {
namespace {

/// Expects correctly rounded values, and scales that match each row's amax.
void expect_nearest(const Quantized& result, const Exact& exact, double slack) {
  ASSERT_NO_FATAL_FAILURE(expect_rounded(result, exact, slack));
  const std::vector<Exact> rows = rows_of(exact, result.values.size(-1));
  const Exact scales = values_of(result.scales);
  for (size_t row = 0; row < rows.size(); ++row) {
    const double peak = peak_of(rows[row]);
    ASSERT_NEAR(scales[row] * (result.values.dtype() == DType::i8 ? 127 : 448), peak, slack * peak);
  }
}

class Quantize : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    for (const DType type : {DType::i8, DType::fp8}) {
      if (can_quantize(placement(), type)) types_.push_back(type);
    }
    ASSERT_FALSE(types_.empty());
  }

  static void check(const Quantized& x, const Quantized& weight, const Tensor& bias, const Epilogue& then) {
    const Exact exact = exact_linear(meaning_of(x), x.values.shape(), meaning_of(weight), bias, then);
    const Tensor y = linear(x, weight, bias, then, dtype());
    SCOPED_TRACE(fmt::format("{} {} by {}", x.values.dtype(), x.values.shape(), weight.values.shape()));
    if (x.values.dtype() == DType::i8) {
      EXPECT_TRUE(is_close(y, exact));
      return;
    }
    // Tensor cores keep 14 bits of an fp8 sum, and truncate the rest after every 32 products.
    const auto cuts = static_cast<double>(divide_up(x.values.size(-1), 32));
    const double rounding = dtype() == DType::bf16 ? 0x1p-8 : 0x1p-11;
    EXPECT_LE(relative_error(values_of(y), exact), rounding + (cuts * 0x1p-14));
  }

  std::vector<DType> types_;
};
MARK_SUITE(Quantize, needs_int8.on("npu fp32"));
UPSLOPE_ON_EVERY_DEVICE(Quantize, true);

TEST_P(Quantize, GivesTheNearestValues) {
  for (const DType type : types_) {
    for (const int64_t width : {16, 208, 8960}) {
      const Tensor x = random({2, 7, width}) * random({2, 7, 1}, 20);
      fill(x.narrow(1, 3, 1), 0);
      for (const Tensor& view : {x, with_gaps(x, 8), with_gaps(x, 1)}) {
        expect_nearest(quantize(view, type), values_of(x), 1e-6);
      }
    }
  }
}

TEST_P(Quantize, AfterANorm) {
  const Tensor x = with_gaps(random({2, 9, 400}, 3, 1), 8);
  const Tensor wide = cast(x, DType::f32);
  const auto [scale, shift] = random_f32({2, 2, 400}, 0.5).chunk<2>(1);
  const Tensor weight = random_f32({400});
  const Tensor bias = random_f32({400});
  const double slack = dtype() == DType::f32 ? 1e-5 : 0x1p-8;  // A composed norm rounds its result.
  for (const DType type : types_) {
    expect_nearest(norm_modulate_quantized(x, scale, shift, 1e-6F, type),
                   values_of(norm_modulate(wide, scale, shift, 1e-6F)), slack);
    // A platform that adds the shift in a pass of its own rounds twice.
    expect_nearest(rms_modulate_quantized(x, scale, shift, 1e-6F, type),
                   values_of(rms_modulate(wide, scale, shift, 1e-6F)), 2 * slack);
    expect_nearest(layer_norm_quantized(x.select(0, 1), weight, bias, 0.5F, type),
                   values_of(layer_norm(wide.select(0, 1), weight, bias, 0.5F)), slack);
  }
}

TEST_P(Quantize, AfterARotation) {
  const double slack = dtype() == DType::f32 ? 1e-5 : 0x1p-8;  // A pass of its own rounds the rotated values.
  const size_t in_use = device().pool().statistics().in_use;
  for (const auto& [width, group] : std::vector<std::pair<int64_t, int64_t>>{
           {16, 4}, {16, 16}, {208, 16}, {64, 64}, {320, 64}, {256, 256}, {3840, 256}, {1024, 1024}, {16384, 256}}) {
    SCOPED_TRACE(fmt::format("{} in groups of {}", width, group));
    const Tensor x = random({1, 3, width}) * random({1, 3, 1}, 20);
    fill(x.narrow(1, 1, 1), 0);
    expect_nearest(quantize(with_gaps(x, group == 64 ? 1 : 8), {DType::i8, group}), convrot_of(values_of(x), group),
                   slack);
  }
  EXPECT_EQ(device().pool().statistics().in_use, in_use);
  EXPECT_THROW(quantize(random({3, 64}), {DType::i8, 32}), ArgumentError);
  EXPECT_THROW(quantize(random({3, 64}), {DType::i8, 256}), ArgumentError);
  EXPECT_THROW(quantize(random({3, 64}), {DType::fp8, 64}), ArgumentError);
}

TEST_P(Quantize, AfterANormAndARotation) {
  const Tensor x = with_gaps(random({2, 3, 512}, 3, 1), 8);
  const Tensor wide = cast(x, DType::f32);
  const auto [scale, shift] = random_f32({2, 2, 512}, 0.5).chunk<2>(1);
  const double slack = dtype() == DType::f32 ? 1e-5 : 0x1p-7;
  for (const int64_t group : {16, 256}) {
    expect_nearest(norm_modulate_quantized(x, scale, shift, 1e-6F, {DType::i8, group}),
                   convrot_of(values_of(norm_modulate(wide, scale, shift, 1e-6F)), group), slack);
    expect_nearest(rms_modulate_quantized(x, scale, shift, 1e-6F, {DType::i8, group}),
                   convrot_of(values_of(rms_modulate(wide, scale, shift, 1e-6F)), group), slack);
  }
}

TEST_P(Quantize, ProductsWithEveryEpilogue) {
  for (const DType type : types_) {
    // [batch, tokens, in, out]
    for (const Shape& size :
         {Shape{2, 19, 16, 48}, {1, 1, 64, 480}, {2, 261, 48, 288}, {1, 37, 1168, 96}, {1, 260, 32, 544}}) {
      const Quantized x = quantize(random({size[0], size[1], size[2]}), type);
      const Quantized weight = quantize(random({size[3], size[2]}, 1 / std::sqrt(size[2])), type);
      const Tensor bias = random({size[3]});
      const Tensor gate = random_f32({size[0], 3, size[3]}).narrow(1, 1, 1);
      const Tensor residual = with_gaps(random({size[0], size[1], size[3]}), 8);
      check(x, weight, {}, {});
      check(x, weight, bias, {.activation = Activation::gelu_tanh});
      check(x, weight, random_f32({size[3]}), {.activation = Activation::silu, .residual = residual});
      check(x, weight, bias, {.gate = gate, .residual = residual});
    }
  }
}

TEST_P(Quantize, ProductsOfManyTiles) {
  for (const DType type : types_) {
    check(quantize(random({4700, 16}), type), quantize(random({1056, 16}), type), {}, {});
  }
}

TEST_P(Quantize, WritesIntoColumnsOfAWiderTensor) {
  for (const DType type : types_) {
    for (const int64_t gap : {1, 8}) {
      const Tensor wide = zeros({{2, 21, 64 + (2 * gap)}, dtype()}, device());
      check(quantize(random({2, 21, 32}), type), quantize(random({64, 32}), type), {},
            {.into = wide.narrow(2, gap, 64)});
      for (const int64_t start : {int64_t{0}, gap + 64})
        EXPECT_EQ(values_of(wide.narrow(2, start, gap)), Exact(42 * gap));
    }
  }
}

TEST_P(Quantize, IntegerSumsDoNotSaturate) {
  const Tensor ones = zeros({{32, 4096}, dtype()}, device()) + 1;
  const Tensor signs = random({32, 4096}, 100);
  for (const Tensor& x : {ones, -1 * ones, clamp(signs, -1, 1)}) {
    for (const float weight : {1.0F, -1.0F}) check(quantize(x, DType::i8), quantize(weight * ones, DType::i8), {}, {});
  }
}

TEST_P(Quantize, NanIsNotLost) {
  const Tensor x = random({3, 64});
  fill(x.narrow(0, 1, 1).narrow(1, 40, 1), NAN);
  for (const DType type : types_) {
    EXPECT_FALSE(all_finite(linear(quantize(x, type), quantize(random({32, 64}), type), {}, {}, dtype())));
  }
}

TEST_P(Quantize, RefusesWhatItCannotDo) {
  EXPECT_THROW(quantize(random({3, 24}), DType::i8), ArgumentError);
  EXPECT_FALSE(can_quantize(placement(), DType::u8));
  if (GetParam().platform == "cuda" || device().traits().description.starts_with("Ascend950")) return;
  EXPECT_FALSE(can_quantize(placement(), DType::fp8));
  EXPECT_THROW(quantize(random({3, 32}), DType::fp8), ArgumentError);
}

TEST_P(Quantize, PassesTheCrossCheck) {
  const Tensor x = random({2, 9, 64});
  const Tensor vector = random_f32({64});
  for (const DType type : types_) {
    CrossCheck cross_check(open_device("cpu"));
    const auto work = [&] {
      linear(layer_norm_quantized(x, vector, vector, 1e-6F, type), quantize(random({64, 64}), type), vector,
             {.residual = x}, dtype());
      quantize(x, {DType::i8, 16});
      rms_modulate_quantized(x, vector.expand({2, 1, 64}), vector.expand({2, 1, 64}), 1e-6F, {DType::i8, 64});
    };
    cross_check.watch(work, false);
    for (const CrossCheck::Row& row : cross_check.rows()) EXPECT_TRUE(row.passed()) << row.op << row.failure;
    EXPECT_EQ(std::ranges::count(cross_check.rows(), "quantized_linear", &CrossCheck::Row::op), 1);
  }
}

class BoundedFp8 : public DeviceTest {
 protected:
  static Quantized fp8(const Tensor& x) { return quantize(x, DType::fp8); }

  static Quantized product(const Quantized& x, const Quantized& weight, const Tensor& bias,
                           Activation activation = Activation::gelu_tanh, const Tensor& into = {}) {
    return linear_in_fp8(x, weight, bias, activation, {into, bounding_scales(x, output_bound_of(weight, bias))});
  }
};
MARK_SUITE(BoundedFp8, needs_fp8_results);
UPSLOPE_ON_EVERY_DEVICE(BoundedFp8, false);

TEST_P(BoundedFp8, ScalesFollowTheLengthsOfRows) {
  for (const int64_t width : {16, 1552, 8960}) {
    const Quantized x = fp8(random({2, 7, width}) * random({2, 7, 1}, 20));
    const Quantized weight = fp8(random({48, width}) * random({48, 1}));
    double longest = 0;
    for (const Exact& row : rows_of(meaning_of(weight), width)) longest = std::max(longest, std::sqrt(dot(row, row)));
    for (const Tensor& bias : {random({48}, 300), Tensor()}) {
      Exact exact;
      for (const Exact& row : rows_of(meaning_of(x), width)) {
        exact.push_back(((std::sqrt(dot(row, row)) * longest) + (bias ? peak_of(values_of(bias)) : 0)) / 448);
      }
      EXPECT_TRUE(is_close(bounding_scales(x, output_bound_of(weight, bias)), exact)) << width;
    }
  }
}

TEST_P(BoundedFp8, ProductsAreTheNearestValues) {
  // [batch, tokens, in, out]
  for (const Shape& size : {Shape{2, 19, 16, 48}, {1, 1, 64, 480}, {2, 261, 48, 288}, {1, 37, 1168, 96}}) {
    const Tensor rows = random({size[0], size[1], size[2]}) * random({size[0], size[1], 1}, 1, 4);
    const Quantized x = fp8(rows);
    const Quantized weight = fp8(random({size[3], size[2]}, 1 / std::sqrt(size[2])));
    const Tensor bias = random({size[3]});
    const double cuts = static_cast<double>(divide_up(size[2], 32)) * 0x1p-14;
    for (const Activation activation : {Activation::none, Activation::gelu_tanh, Activation::silu}) {
      const Exact exact = exact_linear(meaning_of(x), rows.shape(), meaning_of(weight), bias, {activation});
      expect_rounded(product(x, weight, bias, activation), exact, 0x1p-11 + cuts);
    }
  }
}

// A row of signs times itself reaches the bound, and its sum is short enough to be exact.
TEST_P(BoundedFp8, HoldsAProductThatReachesTheBound) {
  const Quantized signs = fp8(affine(above(random({64, 128}), 0), 2, -1));
  const Quantized y = product(signs, signs, {}, Activation::none);
  expect_rounded(y, exact_linear(meaning_of(signs), {64, 128}, meaning_of(signs), {}, {}), 1e-6);
  EXPECT_NEAR(peak_of(meaning_of(y)), 128, 1e-4);
}

// As in trained models, a few channels are huge, and their weights are small.
TEST_P(BoundedFp8, LosesNothingToOutliers) {
  const Tensor rows = random({40, 3072});
  const Tensor matrix = random({256, 3072}, 0.02);
  fill(rows.narrow(1, 5, 2), 1000);
  fill(matrix.narrow(1, 5, 2), 0);
  const Quantized x = fp8(rows);
  const Quantized weight = fp8(matrix);
  const Exact exact = exact_linear(meaning_of(x), rows.shape(), meaning_of(weight), {}, {Activation::gelu_tanh});
  EXPECT_LT(relative_error(meaning_of(product(x, weight, {})), exact), 0x1p-4 / std::numbers::sqrt3);
}

TEST_P(BoundedFp8, SharesRowsWithAnotherResult) {
  const Quantized x = fp8(random({2, 21, 32}));
  const Quantized weight = fp8(random({64, 32}, 0.1));
  const Tensor other = random({2, 21, 48}) * random({2, 21, 1}, 3);
  const Tensor both({{2, 21, 112}, DType::fp8}, device());
  const Tensor least = bounding_scales(x, output_bound_of(weight, {}));
  const Quantized left = quantize_to_fp8(other, {both.narrow(2, 0, 48), least});
  linear_in_fp8(x, weight, {}, Activation::none, {both.narrow(2, 48, 64), left.scales});

  Exact scales = values_of(least);
  const std::vector<Exact> rows = rows_of(values_of(other), 48);
  for (size_t i = 0; i < rows.size(); ++i) scales[i] = std::max(scales[i], peak_of(rows[i]) / 448);
  EXPECT_TRUE(is_close(left.scales, scales));
  expect_rounded({both.narrow(2, 0, 48), left.scales}, values_of(other), 1e-6);
  expect_rounded({both.narrow(2, 48, 64), left.scales},
                 exact_linear(meaning_of(x), {2, 21, 32}, meaning_of(weight), {}, {}), 0x1p-11);
}

TEST_P(BoundedFp8, ZerosStayAndNanIsNotLost) {
  const Quantized next = fp8(random({32, 64}));
  const Quantized nothing = fp8(zeros({{3, 64}, dtype()}, device()));
  EXPECT_EQ(meaning_of(product(nothing, next, {})), Exact(96));
  for (const int which : {0, 1, 2}) {
    const std::array inputs{random({3, 64}), random({64, 64}), random({64})};
    fill(inputs[which].narrow(0, 1, 1), NAN);
    EXPECT_FALSE(all_finite(linear(product(fp8(inputs[0]), fp8(inputs[1]), inputs[2]), next, {}, {}, dtype())));
  }
}

TEST(QuantizeShapes, NeedNoMemory) {
  ShapeDevice device(false);
  const Quantized x = quantize(Tensor({{2, 3, 5, 32}, DType::bf16}, device), DType::fp8);
  const Quantized weight = quantize(Tensor({{48, 32}, DType::bf16}, device), DType::fp8);
  EXPECT_EQ(linear(x, weight, {}, {}, DType::bf16).shape(), (Shape{2, 3, 5, 48}));
}

}  // namespace
}  // namespace upslope::test
