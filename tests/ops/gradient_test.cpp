// Checks the backward functions against finite differences. The Python suite compares them with PyTorch's in f64.

#include "upslope/ops/gradient.h"

#include <random>

#include "support/files.h"
#include "support/maths.h"
#include "upslope/core/profiler.h"
#include "upslope/ops/activation.h"
#include "upslope/ops/attention.h"
#include "upslope/ops/dropout.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/fused_linear.h"
#include "upslope/ops/gather.h"
#include "upslope/ops/linear_training.h"
#include "upslope/ops/masked_attention.h"
#include "upslope/ops/mlp.h"
#include "upslope/ops/norm.h"
#include "upslope/ops/reduce.h"
#include "upslope/ops/rotate.h"
#include "upslope/ops/sums.h"
#include "upslope/ops/tape.h"

namespace upslope::test {
namespace {

using Inputs = std::vector<Tensor>;
using Function = std::function<Tensor(const Inputs&)>;

Inputs gradients_of(const Function& function, const Inputs& inputs, const Tensor& dy) {
  Tape tape;
  for (const Tensor& x : inputs) tape.watch(x);
  Tape::Mark y;
  {
    const Tape::Recording recording(tape);
    y = tape.mark(function(inputs));
  }
  Tape::seed(y, dy);
  tape.run_backward();
  Inputs gradients;
  for (const Tensor& x : inputs) gradients.push_back(Tape::take_gradient(tape.mark(x)));
  return gradients;
}

Tensor joined(const std::array<Tensor, 2>& parts) {
  const auto flat = [](const Tensor& x) { return cast(x, DType::f32).reshape({x.count()}); };
  return concatenate(std::array{flat(parts[0]), flat(parts[1])}, 0);
}

class Gradients : public DeviceTest {
 protected:
  /// In fp32, checks the slope along a random direction of each input. In 16 bits, compares with the fp32 gradients.
  void check(const Inputs& inputs, const Function& function) {
    const Tensor y = function(inputs);
    const Tensor dy = random(y.shape(), 1, 0, y.dtype());
    const Inputs gradients = gradients_of(function, inputs, dy);
    Inputs wide;
    for (const Tensor& x : inputs) wide.push_back(1 * cast(x, DType::f32));
    const Inputs exact = gradients_of(function, wide, cast(dy, DType::f32));
    for (size_t i = 0; i < inputs.size(); ++i) {
      SCOPED_TRACE(i);
      const Exact gradient = values_of(gradients[i]);
      if (dtype() != DType::f32) {
        EXPECT_LE(relative_error(gradient, values_of(exact[i])), dtype() == DType::bf16 ? 0x1p-5 : 0x1p-8);
        continue;
      }
      const Tensor direction = random(inputs[i].shape());
      const auto at = [&](float step) {
        wide[i] = inputs[i] + step * direction;
        return dot(values_of(function(wide)), values_of(dy));
      };
      constexpr float step = 0x1p-9F;
      const double slope = (at(step) - at(-step)) / (2 * step);
      wide[i] = inputs[i];
      EXPECT_NEAR(dot(gradient, values_of(direction)), slope, 2e-3 * std::sqrt(dot(gradient, gradient)));
    }
  }
};

TEST_P(Gradients, OfPlainOpsAndViews) {
  check({random({3, 1, 5}, 0.3, 2), random({4, 1}, 0.3, 2)}, [](const Inputs& in) {
    const Tensor x = in[0] * in[1] / (in[1] + 1) - in[0];
    return tanh(x) + erf(x) * exp(x) + log(in[0]) * rsqrt(in[1]) + sqrt(in[0]) + clamp(in[0], -9, 9) + row_mean(x);
  });
  check({random({2, 7})}, [](const Inputs& in) { return joined({row_max(in[0]), total(in[0])}); });
  check({random({2, 3, 4}), random({2, 5, 4})},
        [](const Inputs& in) { return matmul(in[0], in[1].transpose(1, 2), DType::f32); });
  check({random({4, 9})}, [](const Inputs& in) {
    const auto [a, b, c] = in[0].chunk<3>(1);
    return joined({a * c, repeat_last(in[0].narrow(1, 2, 2).transpose(0, 1), 0, 3)});
  });
  check({random({3, 4})}, [](const Inputs& in) {
    Tensor y = in[0] + in[0];
    copy(3 * in[0].select(0, 2), y.select(0, 0));
    fill(y.narrow(1, 1, 1), 5);
    return y;
  });
}

// Ops read and write random boxes of one buffer, which may coincide, overlap or lie apart.
TEST_P(Gradients, OfRegionsOfABuffer) {
  for (unsigned seed = 0; seed < (GetParam().platform == "cpu" ? 60U : 6U); ++seed) {
    SCOPED_TRACE(seed);
    check({random({2, 6, 8}, 0.5)}, [seed](const Inputs& in) {
      std::mt19937 choices(seed);
      const auto some_box = [&](const Shape& size, Tensor x) {
        for (int axis = 0; axis < x.rank(); ++axis)
          x = x.narrow(axis, static_cast<int64_t>(choices() % (x.size(axis) / size[axis])) * size[axis], size[axis]);
        return x;
      };
      const Tensor buffer = zeros(in[0].spec(), in[0].device());
      Tensor y = total(in[0].narrow(2, 0, 1));
      for (int turn = 0; turn < 6; ++turn) {
        const Shape size{choices() % 2 == 0 ? 1 : 2, std::array{1, 2, 3, 6}[choices() % 4], 1 << (choices() % 4)};
        const int axis = static_cast<int>(choices() % 3);
        const Tensor values = tanh(some_box(size, choices() % 2 == 0 ? in[0] : buffer).transpose(axis, 2) + 0.5F);
        if (choices() % 2 == 0) copy(values, some_box(size, buffer).transpose(axis, 2));
        y = joined({y, values});
      }
      return seed % 2 == 0 ? y : joined({y, buffer});
    });
  }
}

TEST_P(Gradients, OfLinearLayers) {
  const Inputs inputs{random({2, 5, 24}), random({16, 24}, 0.2), random({16}), random_f32({2, 1, 16}),
                      random({2, 5, 16})};
  for (const Activation activation : {Activation::none, Activation::gelu_tanh}) {
    check(inputs, [&](const Inputs& in) { return linear(in[0], in[1], in[2], {activation, in[3], in[4]}); });
  }
  check({inputs[0], inputs[1], inputs[2], inputs[4]},
        [&](const Inputs& in) { return linear(in[0], in[1], in[2], {.gate = inputs[3], .residual = in[3]}); });
  check({inputs[0], inputs[1], inputs[2]}, [](const Inputs& in) {
    Tensor both = zeros({{2, 5, 24}, in[0].dtype()}, in[0].device());
    linear(in[0], in[1], in[2], {.activation = Activation::gelu_tanh, .into = both.narrow(2, 8, 16)});
    return both;
  });
  check({random({300, 8}), random({8, 8}, 0.3)},
        [](const Inputs& in) { return linear(linear(in[0], in[1], {}), in[1], {}, {.residual = in[0]}); });
}

TEST_P(Gradients, OfMlps) {
  const Inputs plain{random({2, 3, 8}), random({16, 8}, 0.3), random({16}), random({8, 16}, 0.3), random({8})};
  check(plain, [](const Inputs& in) {
    const auto [y, z] = linear_gelu(in[0], in[1], in[2]);
    return linear_after_gelu(y, z, in[3], in[4], in[0]) + y.narrow(2, 0, 8);
  });
  check({plain[0], plain[1], random({16, 8}, 0.3), plain[3]},
        [](const Inputs& in) { return gated_mlp(in[0], in[1], in[2], in[3], op::Curve::silu); });
}

TEST_P(Gradients, OfNorms) {
  const Tensor x = random({2, 5, 16}, 1, 0.5);
  const Inputs weighted{x, random_f32({16}), random_f32({16})};
  const Inputs modulated{x, random_f32({2, 1, 16}), random_f32({2, 1, 16})};
  check(weighted, [](const Inputs& in) { return in[0] + layer_norm(in[0], in[1], in[2], 1e-2F); });
  check(weighted, [](const Inputs& in) { return group_norm(in[0], in[1], in[2], 4, 1e-2F, Activation::silu); });
  check({x, weighted[1]}, [](const Inputs& in) { return rms_norm(in[0], in[1], 1e-2F, {Activation::silu}); });
  check(modulated, [](const Inputs& in) { return norm_modulate(in[0], in[1], in[2], 1e-2F); });
  check(modulated, [](const Inputs& in) { return rms_modulate(in[0], in[1], in[2], 1e-2F); });
  check({x, random(x.shape()), weighted[1]},
        [](const Inputs& in) { return joined(add_rms_norm(in[0], in[1], in[2], 1e-2F)); });
  const Tensor rotation = random_f32({5, 4, 2});
  for (const int64_t span : {8, 16}) {
    check({random({1, 5, 2, 2, 8}), random_f32({span}), random_f32({span})}, [&](const Inputs& in) {
      return joined(qk_norm_rotate(in[0].select(2, 0), in[0].select(2, 1), in[1], in[2], rotation, 1e-2F));
    });
  }
  for (const int64_t dim : {8, 24, 128}) {
    const Inputs frozen{random_f32({dim}), random_f32({dim}), random_f32({5, dim / 2, 2})};
    check({random({2, 5, 2, 3, dim})}, [&](const Inputs& in) {
      return joined(qk_norm_rotate(in[0].select(2, 0), in[0].select(2, 1), frozen[0], frozen[1], frozen[2], 1e-2F));
    });
  }
  check({x, random(x.shape()), weighted[1], weighted[2]},
        [](const Inputs& in) { return joined(rms_norm_add_norm(in[0], in[2], in[1], 1e-2F, in[3], 1e-1F)); });
}

TEST_P(Gradients, OfActivationsRotationAndDropout) {
  // No value is within a finite-difference step of a kink.
  const Tensor x =
      cast(Tensor::from_host(std::array{-2.5F, -1.1F, 0.3F, 0.9F, 1.7F, 2.2F, -0.4F, 1.3F}, {2, 4}, device()), dtype());
  for (int curve = 0; curve <= static_cast<int>(op::Curve::quick_gelu); ++curve) {
    const op::Activate how{.curve = static_cast<op::Curve>(curve), .limit = 1.5F};
    check({x}, [&](const Inputs& in) { return activate(in[0], {}, how); });
    check({x}, [&](const Inputs& in) { return activate(in[0].narrow(1, 0, 2), in[0].narrow(1, 2, 2), how); });
  }
  const Tensor turns = random_f32({2, 3, 2});
  for (const bool interleaved : {false, true}) {
    check({random({2, 3, 2, 6})}, [&](const Inputs& in) {
      return dropout(rotate(in[0], turns.select(0, 0), turns.select(0, 1), {interleaved, false}), 0.3F, 7, in[0]);
    });
  }
}

TEST_P(Gradients, OfAttention) {
  check({random({1, 9, 3, 2, 16})}, [](const Inputs& in) {
    return attention(in[0].select(2, 0), in[0].select(2, 1), in[0].select(2, 2), {.last_key_copies = 3});
  });
  check({random({2, 2, 5, 7})},
        [](const Inputs& in) { return masked_softmax(in[0], {}, {0.7F, {.after = 0, .diagonal = -1}}); });
  const Inputs inputs{random({2, 5, 4, 8}), random({2, 7, 2, 8}), random({2, 7, 2, 6}), random_f32({1, 4, 5, 7})};
  check(inputs, [](const Inputs& in) {
    return joined(masked_attention(in[0], in[1], in[2], in[3], {0.4F, {2, 1, 2}, 0.25F, 3}));
  });
}

TEST_P(Gradients, AQueryThatSeesNoKeyGetsAndGivesZeros) {
  const Inputs inputs{random({1, 4, 2, 8}), random({1, 2, 2, 8}), random({1, 2, 2, 8})};
  const auto attend = [](const Inputs& in) {
    return masked_attention(in[0], in[1], in[2], {}, {1, {.after = 0, .diagonal = -2}})[0];
  };
  const Inputs gradients = gradients_of(attend, inputs, random({1, 4, 2, 8}));
  EXPECT_EQ(values_of(attend(inputs).narrow(1, 0, 2)), Exact(32, 0));
  EXPECT_EQ(values_of(gradients[0].narrow(1, 0, 2)), Exact(32, 0));
  for (const Tensor& gradient : gradients) EXPECT_TRUE(all_finite(gradient));
}

TEST_P(Gradients, RecomputedBlocksAddToStandingSumsAndTellWhenTheyAreFinal) {
  const Tensor x = random({6, 16});
  const Tensor dy = random({6, 16});
  const Inputs weights{random({16, 16}, 0.3), random({16, 16}, 0.3)};
  const auto block = [](const Tensor& input, const Tensor& weight) {
    return linear(tanh(input), weight, {}, {.residual = input});
  };
  const Inputs once = gradients_of([&](const Inputs& in) { return block(block(x, in[0]), in[1]); }, weights, dy);

  const Tensor sums = zeros({{2, 16, 16}, DType::f32}, device());
  std::vector<int> order;
  for (int round = 0; round < 2; ++round) {
    Tape tape;
    for (const int i : {0, 1}) tape.watch(weights[i], sums.select(0, i), [&order, i] { order.push_back(i); });
    Tensor y = x;
    {
      const Tape::Recording recording(tape);
      for (const Tensor& weight : weights)
        y = Tape::recomputed([=](const Tensor& input) { return block(input, weight); }, y);
    }
    const std::vector<Tensor> saved = tape.take_saved();
    EXPECT_EQ(saved.size(), 2);
    tape.give_saved(saved);
    Tape::seed(tape.mark(y), dy);
    tape.run_backward();
  }
  EXPECT_EQ(order, (std::vector{1, 0, 1, 0}));
  for (const int i : {0, 1}) EXPECT_TRUE(is_close(once[i], values_of(0.5F * sums.select(0, i))));
}

TEST_P(Gradients, ABlockOfTwoStreamsRecomputesNoLastProductAndJoinsItsGradientOnce) {
  const Inputs frozen{random({16, 16}, 0.3), random_f32({1, 1, 16})};
  const auto block_that = [&](bool ends_block) {
    return [&, ends_block](const Tensor& x) {
      Tensor y(x.spec(), x.device());
      for (const int64_t first : {0, 4}) {
        const Tensor rows = x.narrow(1, first, 4);
        linear(linear(rows, frozen[0], {}), frozen[0], {},
               {.gate = frozen[1], .residual = rows, .into = y.narrow(1, first, 4), .ends_block = ends_block});
      }
      return y;
    };
  };
  const Inputs x{random({1, 8, 16})};
  const Tensor dy = random({1, 8, 16});
  const Inputs kept = gradients_of([&](const Inputs& in) { return block_that(false)(in[0]); }, x, dy);
  const Profiler profiler;
  const Inputs again = gradients_of([&](const Inputs& in) { return Tape::recomputed(block_that(true), in[0]); }, x, dy);
  std::map<std::string, int64_t> calls;
  for (const Profiler::Row& row : profiler.rows()) calls[row.op] += row.calls;
  EXPECT_EQ(calls["linear"], 4 + 2 + 4);
  EXPECT_EQ(calls["copy"], 2);
  EXPECT_EQ(calls["fill"], 0);
  EXPECT_EQ(values_of(again[0]), values_of(kept[0]));
}

// A joint block's image rows are needed while the text's q and k have no gradient yet.
TEST_P(Gradients, PiecesThatWereComputedInPlaceAreNotJoined) {
  const Tensor projected = random({1, 7, 3, 4});
  const Tensor wanted = random(projected.shape());
  const auto rows = [](const Tensor& x, bool of_image) { return of_image ? x.narrow(1, 2, 5) : x.narrow(1, 0, 2); };
  for (const int64_t parts : {2, 1}) {
    Gradient gradient(projected);
    copy(wanted.select(2, 2), gradient.place(projected.select(2, 2)));
    for (int64_t part = 0; part < parts; ++part)
      copy(rows(wanted, true).select(2, part), gradient.place(rows(projected, true).select(2, part)));
    if (parts == 1) fill(rows(wanted, true).select(2, 1), 0);
    const Tensor found = gradient.of(rows(projected, true));
    EXPECT_EQ(values_of(found), values_of(rows(wanted, true)));
    // Joining would have given every element a value.
    EXPECT_EQ(static_cast<bool>(gradient.place(rows(projected, false).select(2, 0))), parts == 2);
  }
}

TEST_P(Gradients, ANormThatEndsABlockIsNotRecomputed) {
  const Tensor weight = random_f32({16});
  const auto block = [&](const Tensor& x) { return rms_norm_add(x * x, weight, x, 1e-3F, {}, /*ends_block=*/true); };
  const Inputs x{random({1, 8, 16})};
  const Tensor dy = random({1, 8, 16});
  const Inputs kept = gradients_of([&](const Inputs& in) { return block(in[0]); }, x, dy);
  const Profiler profiler;
  const Inputs again = gradients_of([&](const Inputs& in) { return Tape::recomputed(block, in[0]); }, x, dy);
  int64_t calls = 0;
  for (const Profiler::Row& row : profiler.rows()) calls += row.op == "rms_norm_add" ? row.calls : 0;
  EXPECT_EQ(calls, 1);
  EXPECT_EQ(values_of(again[0]), values_of(kept[0]));
}

TEST_P(Gradients, ASwiGluThatIsNotReadIsRecomputedInItsBackward) {
  const Inputs frozen{random({48, 16}, 0.3), random({16, 24}, 0.3)};
  const auto block = [&](const Tensor& x) {
    const Epilogue last{.residual = x, .ends_block = true};
    return linear(linear_swiglu({x}, {frozen[0]}, x.dtype(), {}, !is_left_out(last)), frozen[1], {}, last);
  };
  const Inputs x{random({1, 8, 16})};
  const Tensor dy = random({1, 8, 16});
  const Inputs kept = gradients_of([&](const Inputs& in) { return block(in[0]); }, x, dy);
  const Profiler profiler;
  const Inputs again = gradients_of([&](const Inputs& in) { return Tape::recomputed(block, in[0]); }, x, dy);
  std::map<std::string, int64_t> calls;
  for (const Profiler::Row& row : profiler.rows()) calls[row.op] += row.calls;
  EXPECT_EQ(calls["linear_glu"], 0);
  EXPECT_EQ(calls["linear_swiglu_backward"], 1);
  EXPECT_EQ(values_of(again[0]), values_of(kept[0]));
}

TEST_P(Gradients, AnOpWithoutOneIsNamed) {
  const Tensor rows = Tensor::from_host(std::array{0}, {1}, device());
  const auto look_up = [&](const Inputs& in) { return gather(in[0], rows); };
  EXPECT_TRUE(throws<ArgumentError>([&] { gradients_of(look_up, {random({2, 3})}, random({1, 3})); },
                                    {"gather", "no gradient"}));
}

UPSLOPE_ON_EVERY_DEVICE(Gradients, false);

}  // namespace
}  // namespace upslope::test
