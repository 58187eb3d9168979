#include "upslope/ops/attention.h"

#include <algorithm>

#include "support/maths.h"
#include "upslope/core/copy.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/reduce.h"

namespace upslope::test {
namespace {

class Attention : public DeviceTest {
 protected:
  /// Checks one query in every `step`.
  static void check(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options = {},
                    int64_t step = 1) {
    const int64_t dim = q.size(3);
    const auto by_head = [&](const Tensor& x) { return rows_of(values_of(x.transpose(1, 2)), dim); };
    const std::vector<Exact> queries = by_head(q);
    const std::vector<Exact> keys = by_head(k);
    const std::vector<Exact> values = by_head(v);
    const Exact bias =
        options.bias ? values_of(options.bias.expand({q.size(0), q.size(2), q.size(1), k.size(1)})) : Exact();
    const double scale = options.scale.value_or(1 / std::sqrt(dim));
    const int64_t stored = k.size(1);

    Exact y;
    Exact totals;
    for (int64_t row = 0; row < std::ssize(queries); row += step) {
      const int64_t first = row / q.size(1) * stored;
      Exact scores(stored + options.last_key_copies - 1);
      for (int64_t i = 0; i < std::ssize(scores); ++i) {
        const int64_t key = std::min(i, stored - 1);
        scores[i] = (scale * dot(queries[row], keys[first + key])) + (bias.empty() ? 0 : bias[(row * stored) + key]);
      }
      totals.push_back(softmax_in_place(scores));
      Exact mixed(dim);
      for (int64_t i = 0; i < std::ssize(scores); ++i) {
        for (int64_t d = 0; d < dim; ++d) mixed[d] += scores[i] * values[first + std::min(i, stored - 1)][d];
      }
      y.insert(y.end(), mixed.begin(), mixed.end());
    }

    const auto checked = [&](const Tensor& rows) { return rows.unflatten(0, {-1, step}).select(1, 0); };
    const auto [result, log_sum_exp] = attention_with_log_sum_exp(q, k, v, options);
    SCOPED_TRACE(fmt::format("q {}, k {}", q.shape(), k.shape()));
    EXPECT_TRUE(is_close(checked(result.transpose(1, 2).flatten(0, 2)), y));
    EXPECT_TRUE(is_close(checked(log_sum_exp.flatten(0, 2)), totals));
    EXPECT_TRUE(is_close(checked(attention(q, k, v, options).transpose(1, 2).flatten(0, 2)), y));
  }
};
UPSLOPE_ON_EVERY_DEVICE(Attention, true);

TEST_P(Attention, AtSizesOnAndOffTheTiles) {
  // [batch, queries, keys, heads, dim]
  for (const Shape& s : {Shape{2, 19, 23, 3, 14},
                         {1, 1, 131, 4, 64},
                         {2, 200, 1, 2, 128},
                         {1, 256, 128, 1, 128},
                         {2, 261, 515, 2, 128},
                         {1, 261, 130, 3, 128},
                         {2, 390, 515, 2, 64},
                         {1, 70, 70, 1, 384}}) {
    check(random({s[0], s[1], s[3], s[4]}), random({s[0], s[2], s[3], s[4]}), random({s[0], s[2], s[3], s[4]}));
  }
}

TEST_P(Attention, TakesViews) {
  for (const int64_t gap : {1, 8}) {
    const auto [q, k, v] = with_gaps(random({2, 137, 6, 128}), gap).chunk<3>(2);
    check(q, k, v);
  }
}

TEST_P(Attention, WritesIntoItsPlaceAlone) {
  for (const int64_t dim : {64, 128}) {
    const auto [q, k, v] = random({2, 137, 6, dim}).chunk<3>(2);
    const Tensor whole = zeros({{2, 140, 3, dim}, dtype()}, device());
    const Tensor place = whole.narrow(1, 0, 137).narrow(2, 1, 2);
    attention(q, k, v, {.into = place});
    EXPECT_EQ(values_of(place), values_of(attention(q, k, v)));
    fill(place, 0);
    EXPECT_EQ(values_of(whole), Exact(whole.count()));
  }
}

TEST_P(Attention, WithABiasAndAScale) {
  const Tensor bias = random_f32({35, 150, 3}, 2).permute({2, 0, 1});
  check(random({2, 35, 3, 16}), random({2, 150, 3, 16}), random({2, 150, 3, 16}), {.scale = 1, .bias = bias});
}

TEST_P(Attention, LastKeyStandsForItsCopies) {
  for (const int64_t keys : {2, 12, 128, 129}) {
    const Shape shape{1, keys, 2, 128};
    check(random({1, 40, 2, 128}, 2), random(shape), random(shape), {.last_key_copies = 513 - keys});
  }
  check(random({1, 9, 2, 8}), random({1, 5, 2, 8}), random({1, 5, 2, 8}),
        {.bias = random_f32({5}), .last_key_copies = 4});
}

TEST_P(Attention, ScoresMayClimbOrFallSteeply) {
  std::vector<float> ramp(700);
  for (size_t key = 0; key < ramp.size(); ++key) ramp[key] = (static_cast<float>(key) / 100) - 3;
  const Tensor offsets = cast(Tensor::from_host(ramp, {700, 1, 1}, device()), dtype());
  for (const int64_t dim : {128, 64}) {
    const Tensor k = random({1, 700, 1, dim}) + offsets;
    for (const double direction : {1.0, -1.0}) check(random({1, 90, 1, dim}, 1, direction), k, random(k.shape()));
  }
}

TEST_P(Attention, ALateScoreMayBeBeyondTheRangeOfExp) {
  const Tensor k = random({1, 400, 1, 128});
  fill(k.narrow(1, 300, 1), 12);
  fill(k.narrow(1, 390, 1), 12);
  check(random({1, 20, 1, 128}, 0.1, 1), k, random(k.shape()));
}

TEST_P(Attention, NanInAKeyIsNotLost) {
  const Tensor k = random({1, 300, 1, 128});
  fill(k.narrow(1, 200, 1).narrow(3, 0, 1), NAN);
  EXPECT_FALSE(all_finite(attention(random({1, 3, 1, 128}), k, random({1, 300, 1, 128}))));
}

using SlowAttention = Attention;
MARK_SUITE(SlowAttention, heavy_tier);
UPSLOPE_ON_EVERY_DEVICE(SlowAttention, true);

TEST_P(SlowAttention, MemoryIsLinearInTheTokens) {
  const auto peak_for = [&](int64_t tokens) {
    const Shape shape{1, tokens, 4, 8};
    device().pool().reset_peak();
    check(random(shape), random(shape), random(shape), {}, 100);
    return device().pool().statistics().peak_in_use;
  };
  EXPECT_LT(peak_for(6000), peak_for(4200) * 60 / 42 * 11 / 10);
}

TEST_P(SlowAttention, ManyBandsOfQueries) {
  for (const int64_t dim : {128, 64}) {
    check(random({1, 9000, 5, dim}), random({1, 270, 5, dim}), random({1, 270, 5, dim}), {}, 90);
  }
}

TEST_P(Attention, Softmax) {
  for (const int64_t width : {3, 1000}) {
    const Tensor x = with_gaps(random_f32({40, width}, 3, 50), 1);
    Exact y;
    Exact totals;
    for (Exact& row : rows_of(values_of(x), width)) {
      for (double& score : row) score *= 0.5;
      totals.push_back(softmax_in_place(row));
      y.insert(y.end(), row.begin(), row.end());
    }
    const auto [weights, log_sum_exp] = softmax(x, 0.5, dtype());
    EXPECT_TRUE(is_close(weights, y));
    EXPECT_TRUE(is_close(log_sum_exp, totals));
  }
}

}  // namespace
}  // namespace upslope::test
