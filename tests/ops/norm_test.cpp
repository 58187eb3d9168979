#include "upslope/ops/norm.h"

#include <numeric>

#include "support/maths.h"
#include "upslope/core/copy.h"

namespace upslope::test {
namespace {

using Norm = DeviceTest;
UPSLOPE_ON_EVERY_DEVICE(Norm, true);

constexpr float epsilon = 1e-3F;  // This is large enough to affect the results.
constexpr std::array<int64_t, 7> widths{13, 16, 96, 384, 1536, 5120, 9000};

/// Divides each row by its root mean square, after subtracting its mean if `centred` is set.
Exact normalised(const Tensor& x, int64_t width, bool centred) {
  Exact y;
  for (Exact& row : rows_of(values_of(x), width)) {
    const double mean = centred ? std::accumulate(row.begin(), row.end(), 0.0) / static_cast<double>(width) : 0;
    for (double& value : row) value -= mean;
    const double size = std::sqrt((dot(row, row) / static_cast<double>(width)) + epsilon);
    for (const double value : row) y.push_back(value / size);
  }
  return y;
}

TEST_P(Norm, LayerNormAndModulation) {
  for (const int64_t width : widths) {
    const Tensor x = with_gaps(random({2, 7, width}, 0.3, 5), 8);
    const auto [scale, shift] = random_f32({2, 2, width}).chunk<2>(1);
    const Exact scales = values_of(scale);
    const Exact shifts = values_of(shift);
    Exact affine = normalised(x, width, true);
    Exact modulated = affine;
    for (size_t i = 0; i < affine.size(); ++i) {
      const size_t own = (i / (7 * width) * width) + (i % width);
      affine[i] = (affine[i] * scales[i % width]) + shifts[i % width];
      modulated[i] = (modulated[i] * (1 + scales[own])) + shifts[own];
    }
    EXPECT_TRUE(
        is_close(layer_norm(x, scale.select(0, 0).select(0, 0), shift.select(0, 0).select(0, 0), epsilon), affine));
    EXPECT_TRUE(is_close(norm_modulate(x, scale, shift, epsilon), modulated));
  }
}

TEST_P(Norm, RmsNorm) {
  for (const int64_t width : widths) {
    for (const Activation activation : {Activation::none, Activation::silu, Activation::gelu_tanh}) {
      const Tensor x = random({11, width}, 0.1);
      const Tensor weight = random_f32({width});
      const Exact weights = values_of(weight);
      Exact y = normalised(x, width, false);
      for (size_t i = 0; i < y.size(); ++i) y[i] = activated(y[i] * weights[i % width], activation);
      EXPECT_TRUE(is_close(rms_norm(with_gaps(x, 1), weight, epsilon, {.activation = activation}), y));

      const auto [before, place, after] = zeros({{33, width}, dtype()}, device()).chunk<3>(0);
      rms_norm(x, weight, epsilon, {.activation = activation, .into = place});
      EXPECT_TRUE(is_close(place, y));
      EXPECT_EQ(values_of(before), Exact(y.size()));
      EXPECT_EQ(values_of(after), Exact(y.size()));
    }
  }
}

TEST_P(Norm, RmsNormBeforeAResidual) {
  for (const int64_t width : widths) {
    const Tensor x = with_gaps(random({1, 11, width}, 0.1), 8);
    const Tensor residual = with_gaps(random({1, 11, width}), 16);
    const Tensor weight = random_f32({width}, 0.3);
    const Exact weights = values_of(weight);
    const Exact normed = normalised(x, width, false);
    Exact y = values_of(residual);
    for (size_t i = 0; i < y.size(); ++i) y[i] += normed[i] * weights[i % width];
    EXPECT_TRUE(is_close(rms_norm_add(x, weight, residual, epsilon), y));

    const Tensor next_weight = random_f32({width}, 0.3, 1);
    const auto [sum, next] = rms_norm_add_norm(x, weight, residual, 2 * epsilon, next_weight, epsilon);
    EXPECT_TRUE(is_close(sum, values_of(rms_norm_add(x, weight, residual, 2 * epsilon))));
    const Exact next_weights = values_of(next_weight);
    Exact wanted = normalised(sum, width, false);
    for (size_t i = 0; i < wanted.size(); ++i) wanted[i] *= next_weights[i % width];
    EXPECT_TRUE(is_close(next, wanted));
  }
}

TEST_P(Norm, GroupNorm) {
  // [batch, pixels, channels, groups]
  for (const Shape& size : {Shape{2, 35, 6, 3}, {1, 3001, 128, 32}, {1, 77, 512, 32}}) {
    const int64_t pixels = size[1];
    const int64_t channels = size[2];
    const int64_t run = channels / size[3];
    const Tensor x = random(size.without(3), 0.3, 5);
    const auto [weight, bias] = random_f32({2 * channels}).chunk<2>(0);
    const Exact weights = values_of(weight);
    const Exact biases = values_of(bias);
    const Exact by_group = normalised(x.unflatten(2, {size[3], run}).transpose(1, 2), pixels * run, true);
    for (const Activation activation : {Activation::none, Activation::silu}) {
      Exact y;
      for_each_index(x.shape(), [&](const Shape& i) {
        const double value = by_group[offset_of({i[0], i[2] / run, i[1], i[2] % run}, {size[0], size[3], pixels, run})];
        y.push_back(activated((value * weights[i[2]]) + biases[i[2]], activation));
      });
      EXPECT_TRUE(is_close(group_norm(x, weight, bias, size[3], epsilon, activation), y));
    }
  }
}

TEST_P(Norm, RowOfZerosStaysZero) {
  EXPECT_EQ(values_of(rms_norm(zeros({{2, 96}, dtype()}, device()), random_f32({96}), 1e-26F)), Exact(192));
}

TEST_P(Norm, QkNormRotate) {
  for (const Shape& size : {Shape{2, 69, 3, 14}, {2, 5, 4, 64}, {1, 7, 12, 128}}) {
    const int64_t width = size[2] * size[3];
    const auto [q, k, v] = random(size.with(2, 3 * size[2])).chunk<3>(2);
    const Tensor turning = random_f32({size[1], size[3] / 2, 2});
    for (const auto& [span, is_turned] : {std::pair{width, true}, {size[3], true}, {size[3], false}}) {
      const Tensor rotation = is_turned ? turning : Tensor();
      const auto [q_weight, k_weight] = random_f32({2 * span}).chunk<2>(0);
      const Exact turns = values_of(rotation);
      const auto exact = [&](const Tensor& x, const Tensor& weight) {
        const Exact weights = values_of(weight);
        Exact y = normalised(x, std::ssize(weights), false);
        for (size_t i = 0; i < y.size(); ++i) y[i] *= weights[i % weights.size()];
        for (size_t i = 0; i < y.size() && !turns.empty(); i += 2) {
          const double* turn = &turns[(i / width % size[1] * size[3]) + (i % size[3])];
          const auto [a, b] = std::pair{y[i], y[i + 1]};
          y[i] = (a * turn[0]) - (b * turn[1]);
          y[i + 1] = (a * turn[1]) + (b * turn[0]);
        }
        return y;
      };
      const auto [queries, keys] = qk_norm_rotate(q, k, q_weight, k_weight, rotation, epsilon);
      EXPECT_TRUE(is_close(queries, exact(q, q_weight)));
      EXPECT_TRUE(is_close(keys, exact(k, k_weight)));

      const auto places = zeros({size.with(1, 2 * size[1]), dtype()}, device()).chunk<2>(1);
      qk_norm_rotate(q, k, q_weight, k_weight, rotation, epsilon, places);
      EXPECT_TRUE(is_close(places[0], exact(q, q_weight)));
      EXPECT_TRUE(is_close(places[1], exact(k, k_weight)));
    }
  }
}

}  // namespace
}  // namespace upslope::test
