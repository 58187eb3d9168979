#include "upslope/ops/linear.h"

#include "support/maths.h"
#include "upslope/core/copy.h"

namespace upslope::test {
namespace {

using Linear = DeviceTest;
UPSLOPE_ON_EVERY_DEVICE(Linear, true);

Exact plain_linear(const Tensor& x, const Tensor& weight, const Tensor& bias, const Epilogue& then) {
  return test::exact_linear(values_of(x), x.shape(), values_of(weight), bias, then);
}

TEST_P(Linear, WithEveryEpilogue) {
  // [batch, tokens, in, out]: odd, one token, aligned with many tokens, deep, and an odd number of tiles.
  for (const Shape& size :
       {Shape{2, 19, 13, 7}, {1, 1, 64, 200}, {2, 300, 64, 136}, {1, 37, 1100, 250}, {1, 260, 136, 544}}) {
    const Tensor x = random({size[0], size[1], size[2]});
    const Tensor weight = random({size[3], size[2]}, 1 / std::sqrt(size[2]));
    const Tensor gate = random_f32({size[0], 3, size[3]}).narrow(1, 1, 1);
    const Tensor residual = random({size[0], size[1], size[3]});
    for (const Tensor& bias : {Tensor(), random({size[3]})}) {
      for (const Epilogue& then : {Epilogue{},
                                   {.activation = Activation::gelu_tanh},
                                   {.activation = Activation::gelu},
                                   {.activation = Activation::silu, .residual = residual},
                                   {.residual = residual},
                                   {.gate = gate, .residual = residual},
                                   {.activation = Activation::gelu_tanh, .gate = gate, .residual = residual}}) {
        EXPECT_TRUE(is_close(linear(x, weight, bias, then), plain_linear(x, weight, bias, then)));
      }
    }
  }
}

TEST_P(Linear, TakesViews) {
  for (const int64_t gap : {1, 8}) {
    const Tensor x = with_gaps(random({2, 21, 40}), gap);
    const Tensor weight = random({40, 24}, 0.2).transpose(0, 1);
    const Tensor bias = with_gaps(random({24}), gap);
    const Epilogue then{.residual = with_gaps(random({2, 21, 24}), gap)};
    EXPECT_TRUE(is_close(linear(x, weight, bias, then), plain_linear(x, weight, bias, then)));
  }
}

TEST_P(Linear, WritesIntoItsPlaceAlone) {
  for (const int64_t gap : {1, 8}) {
    const Tensor x = random({1, 21, 40});
    const Tensor weight = random({24, 40}, 0.2);
    const Tensor bias = random({24});
    for (Epilogue then : {Epilogue{},
                          {.activation = Activation::gelu_tanh},
                          {.gate = random_f32({1, 1, 24}), .residual = random({1, 21, 24})}}) {
      const Tensor whole = zeros({{1, 21, 24 + gap}, dtype()}, device());
      then.into = whole.narrow(2, gap, 24);
      linear(x, weight, bias, then);
      EXPECT_TRUE(is_close(then.into, plain_linear(x, weight, bias, then)));
      EXPECT_EQ(values_of(whole.narrow(2, 0, gap)), Exact(21 * gap));
    }
  }
}

TEST_P(Linear, KeepsFp32PrecisionOverWeightsOfAnyType) {
  const Tensor x = random_f32({45, 300});
  const Tensor weight = random({77, 300});
  const Tensor bias = random({77});
  EXPECT_TRUE(is_close(linear(x, weight, bias), plain_linear(x, weight, bias, {})));
}

TEST_P(Linear, TakesNoTokens) { EXPECT_EQ(linear(random({2, 0, 8}), random({5, 8}), {}).shape(), (Shape{2, 0, 5})); }

TEST_P(Linear, Matmul) {
  for (const Shape& size : {Shape{3, 17, 9, 5}, {2, 64, 128, 72}, {1, 1, 30, 90}, {4, 50, 1, 1}}) {
    const auto [batch, m, k, n] = std::array{size[0], size[1], size[2], size[3]};
    for (const Tensor& a :
         {random({batch, m, k}), random({m, batch, k}).transpose(0, 1), random({batch, k, m}).transpose(1, 2)}) {
      for (const Tensor& b : {with_gaps(random({batch, k, n}), 1), random({batch, n, k}).transpose(1, 2),
                              random({k, n}).expand({batch, k, n})}) {
        const std::vector<Exact> rows = rows_of(values_of(a), k);
        const std::vector<Exact> columns = rows_of(values_of(b.transpose(1, 2)), k);
        Exact y;
        for_each_index({batch, m, n}, [&](const Shape& i) {
          y.push_back(dot(rows[(i[0] * size[1]) + i[1]], columns[(i[0] * size[3]) + i[2]]));
        });
        EXPECT_TRUE(is_close(matmul(a, b, dtype()), y));
        EXPECT_TRUE(is_close(matmul(a, b, DType::f32), y));
      }
    }
  }
}

}  // namespace
}  // namespace upslope::test
