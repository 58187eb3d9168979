#include "upslope/ops/quantized.h"

#include <algorithm>

#include "support/maths.h"
#include "upslope/core/copy.h"
#include "upslope/core/cross_check.h"
#include "upslope/core/decode.h"
#include "upslope/core/platform.h"
#include "upslope/core/shape_device.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/norm.h"
#include "upslope/ops/reduce.h"

namespace upslope::test {
namespace {

/// Values times scales.
Exact meaning_of(const Quantized& x) {
  const Exact scales = values_of(x.scales);
  Exact values;
  for (const uint8_t byte : elements_of<uint8_t>(x.values)) {
    const double value = x.values.dtype() == DType::i8 ? static_cast<int8_t>(byte) : double{decode::from_e4m3(byte)};
    values.push_back(value * scales[values.size() / x.values.size(-1)]);
  }
  return values;
}

/// Each scale fits its row, and each value is the nearest, where `exact` may itself be off by `slack` of a row's peak.
void expect_nearest(const Quantized& result, const Exact& exact, double slack) {
  const bool is_int = result.values.dtype() == DType::i8;
  const int64_t width = result.values.size(-1);
  const std::vector<Exact> found = rows_of(meaning_of(result), width);
  const std::vector<Exact> rows = rows_of(exact, width);
  const Exact scales = values_of(result.scales);
  ASSERT_EQ(found.size(), rows.size());
  for (size_t row = 0; row < rows.size(); ++row) {
    const double peak = std::max(std::ranges::max(rows[row]), -std::ranges::min(rows[row]));
    ASSERT_NEAR(scales[row] * (is_int ? 127 : 448), peak, slack * peak);
    for (int64_t i = 0; i < width; ++i) {
      const int exponent = std::max(std::ilogb(std::abs(found[row][i] / scales[row]) + 0x1p-20), -6);
      const double step = scales[row] * (is_int ? 1 : std::ldexp(0.125, exponent));
      ASSERT_NEAR(found[row][i], rows[row][i], (step / 2) + (slack * peak)) << "row " << row << ", column " << i;
    }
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
    if (!types_.empty()) return;
    ASSERT_TRUE(GetParam().platform == "npu" && dtype() == DType::f32);
    GTEST_SKIP() << "no 8-bit products";
  }

  static void check(const Quantized& x, const Quantized& weight, const Tensor& bias, const Epilogue& then) {
    const Exact exact = exact_linear(meaning_of(x), x.values.shape(), meaning_of(weight), bias, then);
    const Tensor y = linear(x, weight, bias, then, dtype());
    SCOPED_TRACE(fmt::format("{} {} by {}", x.values.dtype(), x.values.shape(), weight.values.shape()));
    if (x.values.dtype() == DType::i8) {
      EXPECT_TRUE(is_close(y, exact));
      return;
    }
    // Tensor cores keep 14 bits of an fp8 sum, and cut off the rest after every 32 products.
    const auto cuts = static_cast<double>(divide_up(x.values.size(-1), 32));
    const double rounding = dtype() == DType::bf16 ? 0x1p-8 : 0x1p-11;
    EXPECT_LE(relative_error(values_of(y), exact), rounding + (cuts * 0x1p-14));
  }

  std::vector<DType> types_;
};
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
  const double slack = dtype() == DType::f32 ? 1e-5 : 0x1p-8;  // a composed norm rounds its result
  for (const DType type : types_) {
    expect_nearest(norm_modulate_quantized(x, scale, shift, 1e-6F, type),
                   values_of(norm_modulate(wide, scale, shift, 1e-6F)), slack);
    expect_nearest(layer_norm_quantized(x.select(0, 1), weight, bias, 0.5F, type),
                   values_of(layer_norm(wide.select(0, 1), weight, bias, 0.5F)), slack);
  }
}

TEST_P(Quantize, ProductsWithEveryEpilogue) {
  for (const DType type : types_) {
    // [batch, tokens, in, out]
    for (const Shape& size : {Shape{2, 19, 16, 48}, {1, 1, 64, 480}, {2, 261, 48, 288}, {1, 37, 1168, 96}}) {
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
  if (GetParam().platform == "cuda") return;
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
    };
    cross_check.watch(work, false);
    for (const CrossCheck::Row& row : cross_check.rows()) EXPECT_TRUE(row.passed()) << row.op << row.failure;
    EXPECT_EQ(std::ranges::count(cross_check.rows(), "quantized_linear", &CrossCheck::Row::op), 1);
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
