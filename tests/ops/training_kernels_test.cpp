// Checks each platform's training kernels against the composed forms, which gradient_test.cpp checks.

#include <cmath>

#include "support/kernel_test.h"
#include "support/maths.h"
#include "upslope/core/copy.h"
#include "upslope/ops/activation.h"
#include "upslope/ops/attention.h"
#include "upslope/ops/dropout.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/fused_linear.h"
#include "upslope/ops/linear.h"
#include "upslope/ops/linear_training.h"
#include "upslope/ops/losses.h"
#include "upslope/ops/masked_attention.h"
#include "upslope/ops/mlp.h"
#include "upslope/ops/norm.h"
#include "upslope/ops/optimisers.h"
#include "upslope/ops/rotate.h"
#include "upslope/ops/sums.h"
#include "upslope/ops/tape.h"

namespace upslope::test {
namespace {

struct RowLayout {
  int64_t rows;
  int64_t width;
  int64_t gap;  // see KernelTest::spaced

  bool is_even() const { return width % 8 == 0 && rows > 0; }
  std::string name() const { return fmt::format("{} rows of {}, gap {}", rows, width, gap); }
};

constexpr std::array<RowLayout, 7> small_layouts{
    {{5, 64, 0}, {3, 13, 0}, {7, 40, 8}, {4, 72, 3}, {3, 1128, 0}, {2, 77, 1}, {0, 16, 0}}};

/// These layouts take several thread blocks, and several iterations of each loop.
constexpr std::array<RowLayout, 5> large_layouts{
    {{300, 4096, 0}, {85, 16384, 8}, {9001, 64, 0}, {70, 5120, 0}, {9, 50257, 0}}};

struct AttentionCase {
  int64_t queries;
  int64_t keys;
  int64_t groups;  // The number of key and value heads, for 4 query heads.
  int64_t dim;
  op::Window window;
  bool is_fused;  // Whether CUDA has a fused kernel for the case, in 16 bits.
};

class TrainingKernels : public KernelTest {
 protected:
  static constexpr float epsilon = 1e-3F;

  template <size_t Count>
  void over(const std::array<RowLayout, Count>& layouts, void (TrainingKernels::*check)(const RowLayout&)) {
    for (const RowLayout& layout : layouts) {
      SCOPED_TRACE(layout.name());
      (this->*check)(layout);
    }
  }

 public:
  void check_elementwise(const RowLayout& layout) {
    const Shape shape{2, layout.rows, layout.width};
    const Tensor gate = random_f32({2, 1, layout.width});
    compare({spaced(shape, layout.gap), spaced(shape, layout.gap), gate}, [&](const Tensors& in) -> Tensors {
      const Tensor place = place_like(in[0], layout.gap);
      add(in[0], in[1], place);
      add(place, in[1], place);
      EXPECT_TRUE(has_clean_gaps(place, layout.gap));
      return {place,
              in[0] * in[1].narrow(2, 0, 1),
              tanh(in[0].transpose(1, 2)),
              cast(in[0], DType::f32),
              cast(in[2], in[0].dtype()),
              dropout(in[0], 0.3F, 5),
              dropout(in[0].transpose(0, 1), 0.6F, 6, in[1].transpose(0, 1)),
              gated_add(in[0], in[2], in[1]),
              gated_add(in[0], in[2].narrow(0, 0, 1).expand(gate.shape()), {})};
    });
    EXPECT_TRUE(ran_kernels());
  }

  void check_activations(const RowLayout& layout) {
    using enum op::Curve;
    const Shape shape{layout.rows, layout.width};
    const Tensors inputs{spaced(shape.with(1, 2 * layout.width), layout.gap, 2), spaced(shape, layout.gap)};
    for (const op::Curve curve : {gelu_tanh, gelu, silu, sigmoid, relu, squared_relu, clamped, quick_gelu}) {
      if (shape.count() > 1000 && curve != silu) continue;
      SCOPED_TRACE(static_cast<int>(curve));
      const op::Activate how{curve, 1.5F, 2};
      compare(inputs, [&](const Tensors& in) -> Tensors {
        const auto [a, b] = in[0].chunk<2>(1);
        const Tensor place = place_like(in[0], layout.gap);
        activate_backward(in[1], a, b, how, place.chunk<2>(1));
        EXPECT_TRUE(has_clean_gaps(place, layout.gap));
        return {activate(a, b, how), activate(in[1], {}, how), place, activate_backward(in[1], a, {}, how)[0]};
      });
      EXPECT_TRUE(ran_kernels());
    }
  }

  void check_mlp_products(int64_t rows, int64_t width, int64_t inner, int64_t gap) {
    SCOPED_TRACE(fmt::format("{} rows of {}, through {}, gap {}", rows, width, inner, gap));
    const auto weight = [&](int64_t out, int64_t in) { return spaced({out, in}, gap, 1 / std::sqrt(in)); };
    const Tensors up{spaced({rows, width}, gap), weight(inner, width), random({inner}), spaced({rows, inner}, gap)};
    compare(up, [](const Tensors& in) -> Tensors { return {linear(in[0], in[1], in[2], {.residual = in[3]})}; }, 3);
    compare(up, [](const Tensors& in) -> Tensors { return {linear(in[0], in[1], {})}; }, 2);
    compare(up, [](const Tensors& in) -> Tensors { return {linear_gelu(in[0], in[1], in[2])[0]}; }, 3);
    compare(
        {up[0].unsqueeze(0), weight(2 * inner, width)},
        [](const Tensors& in) -> Tensors { return {linear_swiglu({in[0]}, {in[1]}, in[0].dtype())}; }, 1);
    const Tensors gated{up[0], up[1], weight(inner, width), weight(width, inner), up[3], spaced({rows, inner}, gap)};
    for (const op::Curve curve : {op::Curve::silu, op::Curve::gelu_tanh}) {
      compare(gated, [&](const Tensors& in) -> Tensors {
        const auto [y, a, b] = linear_glu(in[0], in[1], in[2], curve);
        const auto [da, db, h] = activated_linear_backward(in[0], in[3], in[4], in[5], curve);
        return {y, a, b, da, db, h, activated_linear_backward(in[0], in[3], in[4], {}, curve)[0]};
      });
    }
  }

  void check_sums(const RowLayout& layout) {
    const Shape shape{2, layout.rows, layout.width};
    compare({spaced(shape, layout.gap, 1, 0.5), spaced(shape, layout.gap)}, [](const Tensors& in) -> Tensors {
      return {column_sum(in[0]), column_sum(in[0], in[1]), column_sum(in[0].transpose(1, 2)), total(in[0], in[0])};
    });
    EXPECT_TRUE(ran_kernels());
  }

  void check_norms(const RowLayout& layout) {
    const Shape shape{2, layout.rows, layout.width};
    const Tensor x = spaced(shape, layout.gap, 0.5, 1);
    const Tensor weight = random_f32({layout.width}, 0.3, 1);
    const Tensor scale = with_gaps(random_f32(shape.with(1, 1)), 4);
    const Tensor shift = random_f32(shape.with(1, 1));
    const auto check = [&](const Tensors& inputs, size_t differentiated, const Work& work) {
      compare(inputs, work, differentiated);
      EXPECT_TRUE(ran_kernels(layout.is_even() && layout.gap % 8 == 0));
    };
    check({x, weight, random_f32({layout.width})}, 3, [](const Tensors& in) -> Tensors {
      return {layer_norm(in[0], in[1], in[2], epsilon) + in[0]};  // The sum makes the backward add to a gradient.
    });
    check({x, weight}, 1, [](const Tensors& in) -> Tensors { return {rms_norm(in[0], in[1], epsilon)}; });
    check({x, spaced(shape, layout.gap), weight}, 3, [](const Tensors& in) -> Tensors {
      const auto [y, sum] = add_rms_norm(in[0], in[1], in[2], epsilon);
      return {y + sum, y, sum};
    });
    check({x, scale, shift}, 3,
          [](const Tensors& in) -> Tensors { return {rms_modulate(in[0], in[1], in[2], epsilon)}; });
    check({x, weight, shift}, 3, [&](const Tensors& in) -> Tensors {
      return {norm_modulate(in[0], in[1].expand(shift.shape()), in[2], epsilon)};
    });
  }

  void check_softmax(const RowLayout& layout) {
    const Tensor x = spaced({1, 2, layout.rows, layout.width}, layout.gap, 3);
    for (const op::Window& window : {op::Window{}, {-1, 0, layout.width - layout.rows}, {9, 2, -4}}) {
      SCOPED_TRACE(window.diagonal);
      const bool is_masked = window.before < 0;
      const auto work = [&](const Tensors& in) -> Tensors {
        // The mask is made of bytes, and its first row hides every key.
        std::vector<int32_t> words(static_cast<size_t>((layout.rows * layout.width / 4) + 1));
        for (int64_t i = 0; i < layout.rows * layout.width; ++i) {
          if (i < layout.width || i % 7 == 3) words[i / 4] |= 1 << (8 * (i % 4));
        }
        const Tensor bytes = Tensor::from_host(words, {std::ssize(words)}, in[0].device()).reinterpret(DType::u8);
        const Tensor hidden = bytes.narrow(0, 0, layout.rows * layout.width).reshape({layout.rows, layout.width});
        return {masked_softmax(in[0], is_masked ? hidden : Tensor(), {0.4F, window})};
      };
      compare({x}, work, 1);
      EXPECT_TRUE(ran_kernels());
    }
  }

  void check_cross_entropy(const RowLayout& layout) {
    std::vector<int32_t> classes(static_cast<size_t>(layout.rows));
    for (int64_t row = 0; row < layout.rows; ++row) {
      classes[row] = row % 4 == 1 ? -1 : static_cast<int32_t>(layout.width - 1 - (row * 37 % layout.width));
    }
    for (const int options : {0b000, 0b001, 0b010, 0b111}) {
      if (layout.rows * layout.width > 100'000 && options % 0b111 != 0) continue;
      SCOPED_TRACE(options);
      const Tensor weights = (options & 0b001) != 0 ? random_f32({layout.width}, 0.2, 1) : Tensor();
      const Tensors inputs{spaced({layout.rows, layout.width}, layout.gap, 3), weights, random_f32({layout.rows})};
      compare(inputs, [&](const Tensors& in) -> Tensors {
        const CrossEntropyOptions how{in[1], (options & 0b010) != 0 ? 0.2F : 0, (options & 0b100) != 0 ? 4.0F : 0};
        const Tensor targets = Tensor::from_host(classes, {layout.rows}, in[0].device());
        const auto [losses, lse] = cross_entropy(in[0], targets, how);
        const Tensor one_value = in[2].narrow(0, 0, std::min<int64_t>(layout.rows, 1)).expand(lse.shape());
        const Tensor apart = cross_entropy_backward(one_value, in[2], in[0], targets, lse, how);
        cross_entropy_backward(in[2], {}, in[0], targets, lse, how, in[0]);
        return {losses, lse, apart, in[0]};
      });
      EXPECT_TRUE(has_clean_gaps(inputs[0], layout.gap));
      EXPECT_TRUE(ran_kernels());
    }
  }

  /// As in a layer, q, k and v are views of one projection, whose outermost axis is the tokens.
  void check_attention(const AttentionCase& c) {
    SCOPED_TRACE(fmt::format("{} queries, {} keys, {} groups of {}, window {} {} {}", c.queries, c.keys, c.groups,
                             c.dim, c.window.before, c.window.after, c.window.diagonal));
    const auto work = [&](const Tensors& in) -> Tensors {
      const auto part = [&](int64_t tokens, int64_t first, int64_t heads) {
        return in[0].transpose(0, 1).narrow(1, 0, tokens).narrow(2, first, heads);
      };
      const auto [y, log_sum_exp] =
          masked_attention(part(c.queries, 0, 4), part(c.keys, 4, c.groups), part(c.keys, 4 + c.groups, c.groups), {},
                           {.scale = 1 / std::sqrt(static_cast<float>(c.dim)), .window = c.window});
      return {y, clamp(log_sum_exp, -100, 100)};
    };
    compare({random({std::max(c.queries, c.keys), 2, 4 + (2 * c.groups), c.dim})}, work, 1);
    EXPECT_TRUE(ran_kernels(c.is_fused && dtype() != DType::f32));
  }
};
UPSLOPE_ON_EVERY_DEVICE(TrainingKernels, false);

TEST_P(TrainingKernels, Elementwise) { over(small_layouts, &TrainingKernels::check_elementwise); }
TEST_P(TrainingKernels, Activations) { over(small_layouts, &TrainingKernels::check_activations); }
TEST_P(TrainingKernels, Sums) { over(small_layouts, &TrainingKernels::check_sums); }
TEST_P(TrainingKernels, Norms) { over(small_layouts, &TrainingKernels::check_norms); }
TEST_P(TrainingKernels, Softmax) { over(small_layouts, &TrainingKernels::check_softmax); }
TEST_P(TrainingKernels, CrossEntropy) { over(small_layouts, &TrainingKernels::check_cross_entropy); }

TEST_P(TrainingKernels, Rotation) {
  for (const auto& [dim, pairs, gap] : {std::array<int64_t, 3>{64, 32, 0}, {48, 16, 8}, {16, 8, 1}, {11, 5, 0}}) {
    for (const bool interleaved : {false, true}) {
      SCOPED_TRACE(fmt::format("{} pairs of {}, interleaved {}", pairs, dim, interleaved));
      const Shape table{interleaved ? 2 : 1, 5, pairs};
      const auto work = [&](const Tensors& in) -> Tensors {
        return {rotate(in[0].transpose(1, 2), in[1], in[2], {interleaved, false}),
                rotate(in[0].transpose(1, 2).narrow(2, 0, 0), in[1], in[2], {interleaved, false})};
      };
      compare({spaced({2, 3, 5, dim}, gap), random_f32(table), with_gaps(random_f32(table), gap)}, work, 1);
      EXPECT_TRUE(ran_kernels(pairs % 8 == 0));
    }
    const Shape whole{1, 5, 2 * pairs};
    compare(
        {spaced({2, 5, 3, dim}, gap), random_f32(whole), with_gaps(random_f32(whole), gap)},
        [](const Tensors& in) -> Tensors { return {rotate_halves(in[0], in[1], in[2])}; }, 1);
    EXPECT_TRUE(ran_kernels(pairs % 8 == 0));
  }
}

TEST_P(TrainingKernels, AddedProducts) {
  for (const auto& [m, k, n, gap] :
       {std::array<int64_t, 4>{32, 48, 16, 0}, {5, 7, 3, 1}, {24, 8, 40, 8}, {8, 0, 8, 0}}) {
    SCOPED_TRACE(fmt::format("{} by {} by {}", m, k, n));
    const Tensors inputs{spaced({k, m}, gap), spaced({k, n}, gap), with_gaps(random_f32({m, n}), gap)};
    compare(inputs, [](const Tensors& in) -> Tensors {
      add_product(in[2], in[0].transpose(0, 1), in[1]);
      add_product(in[2].transpose(0, 1), contiguous(in[1].transpose(0, 1)), in[0]);
      return {in[2]};
    });
    EXPECT_TRUE(has_clean_gaps(inputs[2], gap));
    EXPECT_TRUE(ran_kernels(gap % 8 == 0));
  }
}

TEST_P(TrainingKernels, MlpProducts) {
  check_mlp_products(5, 16, 24, 8);
  check_mlp_products(7, 13, 9, 0);
}

TEST_P(TrainingKernels, Adam) {
  for (const auto& [count, gap] : {std::array<int64_t, 2>{4096, 0}, {555, 0}, {777, 1}, {0, 0}}) {
    for (const bool decouples : {false, true}) {
      SCOPED_TRACE(fmt::format("{} weights, decoupled {}", count, decouples));
      const Tensor weight = decouples ? random_f32({count}) : spaced({count}, gap);
      const Tensor square = exp(random_f32({count}));
      const Tensors inputs{spaced({count}, gap), weight, spaced({count}, gap), square, random_f32({1})};
      compare(inputs, [&](const Tensors& in) -> Tensors {
        const op::AdamStep how{0.5F, {0.8, 0.95}, 1e-2F, 0.3F, decouples, decouples ? 3 : 0};
        adam_step(how, in[0], in[1], in[2], in[3], decouples ? in[4] : Tensor());
        return {in[1], in[2], in[3]};
      });
      EXPECT_TRUE(has_clean_gaps(inputs[2], gap));
      EXPECT_TRUE(ran_kernels());
    }
  }
}

TEST_P(TrainingKernels, CausalAttention) {
  check_attention({32, 32, 4, 64, {-1, 0, 0}, true});
  check_attention({19, 37, 1, 16, {-1, 0, 18}, true});  // The mask is aligned to the bottom right.
}

TEST_P(TrainingKernels, WindowedAttention) {
  check_attention({37, 37, 2, 16, {5, 0, 0}, true});
  check_attention({21, 30, 4, 16, {3, 4, 0}, true});
}

TEST_P(TrainingKernels, OtherAttention) {
  check_attention({23, 9, 2, 32, {}, true});
  check_attention({9, 5, 2, 16, {-1, 0, -4}, false});  // The first queries see no key.
  check_attention({5, 7, 4, 11, {2, -1, 0}, false});
  check_attention({1, 6, 1, 16, {-1, 0, 5}, false});
  check_attention({0, 4, 4, 16, {}, false});
}

TEST_P(TrainingKernels, AttentionOfTheModels) {
  const auto work = [](const Tensors& in) -> Tensors { return {attention(in[0], in[1], in[2])}; };
  compare({random({1, 21, 2, 128}), spaced({1, 13, 2, 128}, 8), random({1, 13, 2, 128})}, work, 3);
  EXPECT_TRUE(ran_kernels(dtype() != DType::f32));
}

// The kernel chooses which weights to drop. But y is linear in v, so y . y equals v . dv if both passes drop the same.
TEST_P(TrainingKernels, AttentionWithDropout) {
  const Shape shape{2, 40, 2, 16};
  const std::array qkv{random(shape), random(shape), random(shape)};
  op::MaskedAttention how{.scale = 0.25F, .window = {-1, 0, 0}, .dropout = 0.4F, .seed = uint64_t{7} << 40};
  const auto [y, log_sum_exp] = masked_attention(qkv[0], qkv[1], qkv[2], {}, how);
  const Exact dv = values_of(attention_backward(y, qkv, y, log_sum_exp, how)[2]);
  const Exact values = values_of(y);
  EXPECT_NEAR(dot(dv, values_of(qkv[2])) / dot(values, values), 1, bound());

  const Tensor ones = affine(qkv[2], 0, 1);
  const Exact kept = values_of(masked_attention(qkv[0], qkv[1], ones, {}, how)[0]);
  EXPECT_NEAR(dot(kept, values_of(ones)) / static_cast<double>(ones.count()), 1, 0.1);
  ++how.seed;
  EXPECT_GT(relative_error(values_of(masked_attention(qkv[0], qkv[1], ones, {}, how)[0]), kept), 0.1);
}

// A card's kernels choose their paths by size, and the emulator would take minutes over these.
using SlowCardKernels = TrainingKernels;
MARK_SUITE(SlowCardKernels, heavy_tier);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(SlowCardKernels);
INSTANTIATE_TEST_SUITE_P(, SlowCardKernels, testing::ValuesIn(card_targets()), testing::PrintToStringParamName());

TEST_P(SlowCardKernels, Elementwise) { over(large_layouts, &TrainingKernels::check_elementwise); }
TEST_P(SlowCardKernels, Activations) { over(large_layouts, &TrainingKernels::check_activations); }
TEST_P(SlowCardKernels, MlpProducts) {
  check_mlp_products(300, 264, 328, 8);
  check_mlp_products(500, 2120, 2504, 0);
  check_mlp_products(2500, 328, 2120, 0);
}
TEST_P(SlowCardKernels, Sums) { over(large_layouts, &TrainingKernels::check_sums); }
TEST_P(SlowCardKernels, Norms) { over(large_layouts, &TrainingKernels::check_norms); }
TEST_P(SlowCardKernels, Softmax) { over(large_layouts, &TrainingKernels::check_softmax); }
TEST_P(SlowCardKernels, CrossEntropy) { over(large_layouts, &TrainingKernels::check_cross_entropy); }
TEST_P(SlowCardKernels, CausalAttention) { check_attention({520, 520, 2, 128, {-1, 0, 0}, true}); }
TEST_P(SlowCardKernels, WindowedAttention) { check_attention({300, 650, 4, 64, {200, 0, 350}, true}); }

// The last rows, which only a 64-bit index reaches, must give the same results as they do on their own.
TEST_P(SlowCardKernels, PastTwoToThe31Elements) {
  constexpr int64_t width = 4096;
  constexpr int64_t last = 8;
  constexpr int64_t rows = (int64_t{1} << 31) / width + last;
  if (device().free_memory() < 6 * rows * width * size_of(dtype())) GTEST_SKIP() << "the card is too small";
  const Tensor tail = random({1, last, width});
  const Tensor x = zeros({{1, rows, width}, dtype()}, device());
  copy(tail, x.narrow(1, rows - last, last));
  const auto tail_of = [](const Tensor& y) { return values_of(y.narrow(1, y.size(1) - last, last)); };
  const auto check = [&](const char* name, const std::function<Tensor(const Tensor&)>& work) {
    EXPECT_LE(relative_error(tail_of(work(x)), tail_of(work(tail))), bound()) << name;
  };
  const Tensor weight = random_f32({width});
  const Tensor table = random_f32({64});
  const auto gradient = [](const std::function<Tensor(const Tensor&)>& work) {
    return [work](const Tensor& input) {
      Tape tape;
      tape.watch(input);
      Tape::Mark y;
      {
        const Tape::Recording recording(tape);
        y = tape.mark(work(input));
      }
      Tape::seed(y, input);
      tape.run_backward();
      return Tape::take_gradient(tape.mark(input));
    };
  };
  const auto check_both = [&](const char* name, const std::function<Tensor(const Tensor&)>& work) {
    check(name, work);
    check(name, gradient(work));
  };
  check("add", [](const Tensor& a) { return a + a; });
  check("gated_add", [&](const Tensor& a) { return gated_add(a, weight.reshape({1, 1, width}), a); });
  check("activate", [](const Tensor& a) { return activate(a, a, {op::Curve::silu}); });
  check("activate_backward", [](const Tensor& a) { return activate_backward(a, a, a, {op::Curve::silu})[1]; });
  check("add_rms_norm", [&](const Tensor& a) { return add_rms_norm(a, a, weight, epsilon)[0]; });
  check("rotate", [&](const Tensor& a) { return rotate(by_head(a, 32), table, table, {false, false}); });
  check_both("layer_norm", [&](const Tensor& a) { return layer_norm(a, weight, weight, epsilon); });
  check_both("softmax", [](const Tensor& a) { return masked_softmax(a.unsqueeze(0), {}, {1, {}}).select(0, 0); });
  check("cross_entropy", [&](const Tensor& a) {
    const Tensor targets = Tensor::from_host(std::vector<int32_t>(a.size(1), 5), {a.size(1)}, device());
    const auto [losses, lse] = cross_entropy(a.select(0, 0), targets);
    return cross_entropy_backward(losses, {}, a.select(0, 0), targets, lse, {}).unsqueeze(0);
  });
  EXPECT_LE(relative_error(values_of(column_sum(x, x)), values_of(column_sum(tail, tail))), 1e-5);

  const op::Dropout how{0.5F, 3};
  Exact kept = values_of(tail);
  for (int64_t i = 0; i < tail.count(); ++i) kept[i] *= how.keeps(x.count() - tail.count() + i) ? 2 : 0;
  EXPECT_EQ(tail_of(dropout(x, how.rate, how.seed)), kept);
}

}  // namespace
}  // namespace upslope::test
