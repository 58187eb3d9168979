#include "upslope/ops/fused_linear.h"

#include "support/quantized.h"
#include "upslope/core/copy.h"
#include "upslope/core/cross_check.h"
#include "upslope/core/deferral.h"
#include "upslope/core/platform.h"

namespace upslope::test {
namespace {

class FusedLinear : public DeviceTest {
 protected:
  /// A layer's factors, and their exact product with its bias.
  struct Product {
    Quantized x;
    Quantized weight;
    Tensor bias;
    Exact exact;
  };

  /// `size` is [batch, tokens, in, out].
  Product product_of(const Shape& size, DType type, bool has_bias) {
    const auto meaning = [](const Quantized& x) { return x.scales ? meaning_of(x) : values_of(x.values); };
    Product made{as_factor(random({size[0], size[1], size[2]}), type),
                 as_factor(random({size[3], size[2]}, 1 / std::sqrt(size[2])), type),
                 has_bias ? random({size[3]}) : Tensor(),
                 {}};
    made.exact = exact_linear(meaning(made.x), made.x.values.shape(), meaning(made.weight), made.bias, {});
    return made;
  }

  /// A composed form rounds the products and then its result, and tensor cores truncate fp8 sums.
  static void expect_near(const Tensor& y, const Exact& exact, const Product& product) {
    const bool is_fp8 = product.x.values.dtype() == DType::fp8;
    const double cuts = is_fp8 ? static_cast<double>(divide_up(product.x.values.size(2), 32)) : 0;
    const double rounding = dtype() == DType::bf16 ? 0x1p-8 : 0x1p-11;
    EXPECT_LE(relative_error(values_of(y), exact), (dtype() == DType::f32 ? 1e-5 : rounding) + (cuts * 0x1p-13))
        << fmt::format("{} {}", product.x.values.dtype(), y.shape());
  }

  static Exact exact_swiglu(const Product& product) {
    const int64_t inner = product.weight.values.size(0) / 2;
    Exact y;
    for (const Exact& row : rows_of(product.exact, 2 * inner)) {
      for (int64_t i = 0; i < inner; ++i) y.push_back(activated(row[i], Activation::silu) * row[inner + i]);
    }
    return y;
  }

  static Exact exact_qkv(const Product& product, const QkNormRotation& then) {
    const int64_t dim = then.q_weight.size(0);
    const int64_t heads = product.weight.values.size(0) / dim / 3;
    const std::array weights{values_of(then.q_weight), values_of(then.k_weight)};
    const std::vector<Exact> turns = rows_of(values_of(then.rotation), dim);
    Exact y;
    int64_t index = 0;
    for (Exact& head : rows_of(product.exact, dim)) {
      const int64_t part = index / heads % 3;
      const Exact& turn = turns[index++ / (3 * heads) % std::ssize(turns)];
      const double size = std::sqrt((dot(head, head) / static_cast<double>(dim)) + then.epsilon);
      for (int64_t i = 0; part < 2 && i < dim; i += 2) {
        const double a = head[i] / size * weights[part][i];
        const double b = head[i + 1] / size * weights[part][i + 1];
        head[i] = (a * turn[i]) - (b * turn[i + 1]);
        head[i + 1] = (a * turn[i + 1]) + (b * turn[i]);
      }
      y.insert(y.end(), head.begin(), head.end());
    }
    return y;
  }

  QkNormRotation rotation_for(int64_t tokens, int64_t dim) {
    return {random_f32({dim}), random_f32({dim}), random_f32({tokens, dim / 2, 2}), 0.1F};
  }
};
UPSLOPE_ON_EVERY_DEVICE(FusedLinear, true);

TEST_P(FusedLinear, SwiGlu) {
  for (const DType type : factor_types(placement())) {
    for (const Shape& size : {Shape{2, 19, 16, 48}, {2, 131, 48, 320}, {1, 37, 272, 256}, {1, 260, 16, 576}}) {
      const Product product = product_of(size, type, false);
      const int64_t inner = size[3] / 2;
      const Tensor wide = zeros({{size[0], size[1], inner + 8}, dtype()}, device());
      expect_near(linear_swiglu(product.x, product.weight, dtype(), wide.narrow(2, 0, inner)), exact_swiglu(product),
                  product);
      EXPECT_EQ(values_of(wide.narrow(2, inner, 8)), Exact(size[0] * size[1] * 8));
    }
  }
}

TEST_P(FusedLinear, QkNormAndRotation) {
  for (const DType type : factor_types(placement())) {
    // [batch, tokens, in, out, dim]
    for (const Shape& size : {Shape{2, 19, 16, 96, 16}, {1, 260, 16, 384, 128}, {2, 21, 144, 768, 128}}) {
      const Product product = product_of(size, type, size[0] == 2);
      const QkNormRotation then = rotation_for(size[1], size[4]);
      expect_near(linear_qkv(product.x, product.weight, product.bias, then, dtype()), exact_qkv(product, then),
                  product);
    }
  }
}

TEST_P(FusedLinear, TwoChainsSideBySide) {
  for (const DType type : factor_types(placement())) {
    const Product text = product_of({1, 7, 48, 384}, type, true);
    const Product image = product_of({1, 140, 32, 384}, type, true);
    const QkNormRotation of_text = rotation_for(7, 128);
    const QkNormRotation of_image = rotation_for(140, 128);
    std::array<Tensor, 3> texts;
    std::array<Tensor, 3> images;
    const auto chain = [](const Product& product, const QkNormRotation& then, std::array<Tensor, 3>& results) {
      const auto& [x, weight, bias, exact] = product;
      results[0] = linear_qkv(x, weight, bias, then, dtype());
      results[1] = x.scales ? linear(x, weight, bias, {}, dtype()) : linear(x.values, weight.values, bias);
      results[2] = contiguous(results[1].transpose(1, 2)).transpose(1, 2);
    };
    Deferral::side_by_side(device(), [&] { chain(text, of_text, texts); }, [&] { chain(image, of_image, images); });
    expect_near(texts[0], exact_qkv(text, of_text), text);
    expect_near(images[0], exact_qkv(image, of_image), image);
    expect_near(texts[2], text.exact, text);
    expect_near(images[2], image.exact, image);
  }
}

TEST_P(FusedLinear, PassesTheCrossCheck) {
  for (const DType type : factor_types(placement())) {
    const Product product = product_of({1, 9, 32, 384}, type, true);
    const QkNormRotation then = rotation_for(9, 128);
    CrossCheck cross_check(open_device("cpu"));
    cross_check.watch(
        [&] {
          linear_swiglu(product.x, product.weight, dtype());
          linear_qkv(product.x, product.weight, product.bias, then, dtype());
        },
        false);
    ASSERT_FALSE(cross_check.rows().empty());
    for (const CrossCheck::Row& row : cross_check.rows()) EXPECT_TRUE(row.passed()) << row.op << ": " << row.failure;
  }
}

}  // namespace
}  // namespace upslope::test
