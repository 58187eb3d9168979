#include "upslope/ops/convolution.h"

#include "support/maths.h"

namespace upslope::test {
namespace {

using Convolution = DeviceTest;
UPSLOPE_ON_EVERY_DEVICE(Convolution, false);

Exact exact_convolution(const Tensor& x, const Tensor& weight, const Tensor& bias, const ConvolutionOptions& options,
                        const Shape& output) {
  const std::vector<Exact> pixels = rows_of(values_of(x), x.size(-1));
  const std::vector<Exact> taps = rows_of(values_of(weight), x.size(-1));
  const Exact offsets = values_of(bias);
  Exact y = options.residual ? values_of(options.residual) : Exact(output.count());
  for_each_index(output.without(-1), [&](const Shape& at) {
    double* sums = &y[offset_of(at, output.without(-1)) * output[-1]];
    for (int64_t out = 0; bias && out < output[-1]; ++out) sums[out] += offsets[out];
    const Shape kernel = weight.shape().without(-1).without(0);
    for_each_index(kernel, [&](const Shape& tap) {
      Shape from = at;
      for (int axis = 0; axis < 3; ++axis) {
        from[axis + 1] = (at[axis + 1] * options.stride[axis]) + tap[axis] - options.padding[axis];
        if (from[axis + 1] < 0 || from[axis + 1] >= x.size(axis + 1)) return;
      }
      const Exact& pixel = pixels[offset_of(from, x.shape().without(-1))];
      const int64_t place = offset_of(tap, kernel);
      for (int64_t out = 0; out < output[-1]; ++out) sums[out] += dot(pixel, taps[(out * kernel.count()) + place]);
    });
  });
  return y;
}

TEST_P(Convolution, MatchesItsDefinition) {
  struct Case {
    Shape x;
    Shape weight;
    Shape y;
    ConvolutionOptions options;
  };
  for (Case c : {Case{{1, 3, 9, 11, 16}, {32, 3, 3, 3, 16}, {1, 1, 9, 11, 32}, {.padding = {0, 1, 1}}},
                 {{1, 3, 19, 21, 96}, {96, 3, 3, 3, 96}, {1, 1, 19, 21, 96}, {.padding = {0, 1, 1}}},
                 {{2, 3, 17, 35, 96}, {3, 3, 3, 3, 96}, {2, 1, 17, 35, 3}, {.padding = {0, 1, 1}}},
                 {{1, 1, 18, 33, 64}, {192, 1, 3, 3, 64}, {1, 1, 18, 33, 192}, {.padding = {0, 1, 1}}},
                 {{2, 4, 7, 6, 5}, {7, 3, 3, 3, 5}, {2, 4, 7, 6, 7}, {.padding = {1, 1, 1}}},
                 {{1, 5, 9, 12, 8}, {16, 3, 3, 2, 8}, {1, 2, 5, 4, 16}, {.stride = {2, 2, 3}, .padding = {0, 1, 0}}},
                 {{1, 3, 4, 5, 24}, {48, 3, 1, 1, 24}, {1, 1, 4, 5, 48}, {}},
                 {{1, 1, 1, 1, 8}, {200, 1, 3, 3, 8}, {1, 1, 1, 1, 200}, {.padding = {0, 1, 1}}}}) {
    const Tensor x = random(c.x);
    const Tensor weight = random(c.weight, 1 / std::sqrt(c.weight.without(0).count()));
    const Tensor plain = convolution(x, weight, {}, c.options);
    ASSERT_EQ(plain.shape(), c.y);
    EXPECT_TRUE(is_close(plain, exact_convolution(x, weight, {}, c.options, c.y)));

    const Tensor bias = random({c.weight[0]});
    c.options.residual = with_gaps(random(c.y), 1);
    EXPECT_TRUE(is_close(convolution(with_gaps(x, 3), weight, bias, c.options),
                         exact_convolution(x, weight, bias, c.options, c.y)));
  }
}

}  // namespace
}  // namespace upslope::test
