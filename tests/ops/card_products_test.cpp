// A card's GEMM overlaps one tile's epilogue with the next tile, and splits the tiles of its last wave. Only large
// products do either, so these are checked against the same ops in fp32 on the card, which other tests check.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/kernel_test.h"
#include "support/quantized.h"
#include "upslope/core/copy.h"
#include "upslope/core/deferral.h"
#include "upslope/ops/activation.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/fused_linear.h"
#include "upslope/ops/masked_attention.h"
#include "upslope/ops/mlp.h"
#include "upslope/ops/reduce.h"

namespace upslope::test {
namespace {

struct Sizes {
  int64_t batch;
  int64_t tokens;
  int64_t in;
  int64_t out;
};

// On 132 SMs the first three end in a split wave with an odd row of tiles, in a whole wave, and in a split wave. Their
// mainloops are shorter than an epilogue, as long as one, and much longer. In the fourth, each helper spans two tiles.
// The last runs in clusters of eight blocks, which leave an odd column, an odd band and an odd row of tiles.
constexpr std::array<Sizes, 5> all_sizes{
    {{1, 4190, 144, 3456}, {2, 1000, 1552, 3840}, {1, 3072, 3088, 3456}, {1, 3072, 4112, 3456}, {1, 4950, 3088, 7296}}};

class CardProducts : public DeviceTest {
 protected:
  void SetUp() override {
    if (dtype() != DType::bf16) GTEST_SKIP() << "fp32 is the reference";
    DeviceTest::SetUp();
  }

  Tensor weight(int64_t out, int64_t in) { return random({out, in}, 1 / std::sqrt(in)); }
  static Tensor wide(const Tensor& x) { return cast(x, DType::f32); }

  /// A product with the identity gives the values that an 8-bit factor stands for.
  Tensor wide(const Quantized& x) {
    if (!x.scales) return wide(x.values);
    const int64_t size = x.values.size(-1);
    std::vector<float> ones(size * size);
    for (int64_t i = 0; i < size; ++i) ones[i * (size + 1)] = 1;
    const Tensor identity = cast(Tensor::from_host(ones, {size, size}, device()), dtype());
    const Tensor unit = zeros(x.scales.spec(), device());
    fill(unit, 1);
    return wide(linear({x.values, unit}, quantize(identity, x.values.dtype()), {}, {}, dtype())) * x.scales;
  }

  /// Each row is bounded alone, so that one wrong vector shows.
  static void expect_near(const Tensor& y, const Tensor& exact, double bound = 0x1p-7) {
    const Tensor off = wide(y).reshape(exact.shape()) - exact;
    const Exact errors = values_of(row_sum(off * off));
    const Exact sizes = values_of(row_sum(exact * exact));
    const double usual = std::reduce(sizes.begin(), sizes.end()) / static_cast<double>(sizes.size());
    int64_t wrong = 0;
    for (size_t row = 0; row < sizes.size(); ++row)
      wrong += std::sqrt(errors[row] / std::max(sizes[row], usual)) <= bound ? 0 : 1;
    EXPECT_EQ(wrong, 0) << fmt::format("rows of {}", y.shape());
  }

  /// Tensor cores truncate fp8 sums.
  static double bound_for(const Quantized& x) {
    return 0x1p-7 + (x.values.dtype() == DType::fp8 ? static_cast<double>(x.values.size(-1)) * 0x1p-18 : 0);
  }
};
MARK_SUITE(CardProducts, heavy_tier);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(CardProducts);
INSTANTIATE_TEST_SUITE_P(, CardProducts, testing::ValuesIn(card_targets()), testing::PrintToStringParamName());

TEST_P(CardProducts, EpiloguesOfInference) {
  for (const auto& [batch, tokens, in, out] : all_sizes) {
    const Tensor rows = random({batch, tokens, in});
    const Tensor matrix = weight(out, in);
    const Tensor bias = random({out});
    const Tensor gate = random_f32({batch, 1, out});
    const Tensor residual = random({batch, tokens, out});
    const QkNormRotation then{random_f32({128}), random_f32({128}), random_f32({tokens, 64, 2}), 0.1F};
    for (const DType type : factor_types(placement())) {
      SCOPED_TRACE(fmt::format("{} {}", type, rows.shape()));
      const Quantized x = as_factor(rows, type);
      const Quantized w = as_factor(matrix, type);
      const Tensor wide_x = wide(x);
      const Tensor wide_w = wide(w);
      const auto product = [&](const Epilogue& epilogue) {
        return x.scales ? linear(x, w, bias, epilogue, dtype()) : linear(x.values, w.values, bias, epilogue);
      };
      const Tensor exact = linear(wide_x, wide_w, wide(bias));
      const Tensor activated = activate(exact, Activation::gelu_tanh);
      expect_near(product({}), exact, bound_for(x));
      if (!x.scales) expect_near(linear(x.values, w.values, wide(bias)), exact);
      expect_near(product({.activation = Activation::gelu_tanh}), activated, bound_for(x));
      expect_near(product({.gate = gate, .residual = residual}), (exact * gate) + wide(residual), bound_for(x));
      expect_near(linear_swiglu(x, w, dtype()), linear_swiglu({wide_x}, {wide_w}, DType::f32), bound_for(x));
      expect_near(linear_qkv(x, w, bias, then, dtype()), linear_qkv({wide_x}, {wide_w}, wide(bias), then, DType::f32),
                  bound_for(x));
      if (type != DType::fp8 || !device().traits().bounds_fp8) continue;
      const Quantized place{.scales = bounding_scales(x, output_bound_of(w, bias))};
      expect_near(wide(linear_in_fp8(x, w, bias, Activation::gelu_tanh, place)), activated, 0x1p-4);
    }
  }
}

TEST_P(CardProducts, TwoLayersInOneLaunch) {
  for (const int64_t depth : {832, 6208}) {
    const std::array xs{random({1, 4096, depth}), random({1, 500, 1600})};
    const std::array weights{weight(3072, depth), weight(3072, 1600)};
    const Tensor bias = random({3072});
    std::array<Tensor, 2> ys;
    const auto chain = [&](size_t i) {
      return [&, i] { ys[i] = linear(xs[i], weights[i], i == 0 ? Tensor() : bias); };
    };
    Deferral::side_by_side(device(), chain(0), chain(1));
    expect_near(ys[0], linear(wide(xs[0]), wide(weights[0]), {}));
    expect_near(ys[1], linear(wide(xs[1]), wide(weights[1]), wide(bias)));
  }
}

Tensors gelu_and_its_gradients(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& dy) {
  return differentiate([&] { return linear(x, weight, bias, {.activation = Activation::gelu_tanh}); }, {weight, bias},
                       dy);
}

Tensor gradient_of_unread_swiglu(const Tensor& x, const Tensor& weight, const Tensor& dy) {
  return differentiate([&] { return linear_swiglu({x}, {weight}, x.dtype(), {}, /*is_read=*/false); }, {x}, dy)[1];
}

TEST_P(CardProducts, ProductsOfTraining) {
  for (const auto& [batch, tokens, in, out] : all_sizes) {
    const int64_t rows = batch * tokens;
    // Rows of 16-byte vectors, as a transposed operand needs.
    const Tensors inputs{
        random({rows, in}),  weight(out, in),     weight(out, in), random({in, out}, 1 / std::sqrt(in)),
        random({rows, out}), random({rows, out}), random({out}),   random({in, round_up(rows, 8)})};
    const auto results_of = [](const Tensors& all) {
      const auto& [x, gate, up, down, a, b, bias, dy] =
          std::tie(all[0], all[1], all[2], all[3], all[4], all[5], all[6], all[7]);
      Tensors results{linear(x, down.transpose(0, 1), {}, {.residual = a}),
                      matmul(dy.transpose(0, 1).unsqueeze(0), down.unsqueeze(0), x.dtype())};
      const auto add = [&](const auto& more) { results.insert(results.end(), more.begin(), more.end()); };
      add(gelu_and_its_gradients(x, gate, bias, a));
      for (const op::Curve curve : {op::Curve::silu, op::Curve::gelu_tanh}) {
        add(linear_glu(x, gate, up, curve));
        add(activated_linear_backward(x, down, a, b, curve));
      }
      results.push_back(activated_linear_backward(x, down, a, {}, op::Curve::gelu_tanh)[0]);
      results.push_back(gradient_of_unread_swiglu(x, concatenate(std::array{gate, up}, 0), a));
      return results;
    };
    Tensors wide_inputs;
    for (const Tensor& x : inputs) wide_inputs.push_back(wide(x));
    const Tensors results = results_of(inputs);
    const Tensors exact = results_of(wide_inputs);
    for (size_t i = 0; i < results.size(); ++i) {
      SCOPED_TRACE(fmt::format("result {} of {} rows", i, rows));
      expect_near(results[i], exact[i]);
    }
  }
}

TEST_P(CardProducts, AttentionBackward) {
  struct Case {
    Shape queries;  // [batch, tokens, heads, dim]
    int64_t keys;
    int64_t groups;
    op::Window window;
  };
  for (const auto& [shape, keys, groups, window] : {Case{{2, 1100, 13, 128}, 1100, 13, {-1, 0, 0}},
                                                    {{3, 900, 20, 64}, 1030, 10, {-1, 0, 130}},
                                                    {{1, 1001, 19, 128}, 1210, 19, {}},
                                                    {{2, 333, 9, 64}, 1210, 9, {}},
                                                    {{3, 50, 20, 128}, 900, 20, {}},
                                                    {{2, 200, 6, 128}, 700, 2, {-1, 3, 0}}}) {
    SCOPED_TRACE(fmt::format("{}, {} keys", shape, keys));
    const op::MaskedAttention how{.scale = 2 / std::sqrt(static_cast<float>(shape[3])), .window = window};
    const auto [k, v] = random({shape[0], keys, 2 * groups, shape[3]}).chunk<2>(2);
    const std::array qkv{random(shape), k, v};
    const std::array wide_qkv{wide(qkv[0]), wide(k), wide(v)};
    const Tensor dy = random(shape);
    const auto [y, log_sum_exp] = masked_attention(wide_qkv[0], wide_qkv[1], wide_qkv[2], {}, how);
    const Tensor rounded = cast(y, dtype());
    const auto gradients = attention_backward(dy, qkv, rounded, log_sum_exp, how);
    const auto exact = attention_backward(wide(dy), wide_qkv, wide(rounded), log_sum_exp, how);
    for (size_t i = 0; i < exact.size(); ++i) expect_near(gradients[i].flatten(2, 3), exact[i].flatten(2, 3));
  }
}

}  // namespace
}  // namespace upslope::test
