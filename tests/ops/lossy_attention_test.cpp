#include "upslope/ops/lossy_attention.h"

#include <algorithm>
#include <numeric>

#include "support/quantized.h"
#include "upslope/core/copy.h"
#include "upslope/core/cross_check.h"
#include "upslope/core/platform.h"
#include "upslope/core/shape_device.h"
#include "upslope/ops/attention.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/reduce.h"

namespace upslope::test {
namespace {

/// Returns one row for each head and token.
std::vector<Exact> head_rows(const Tensor& x) { return rows_of(values_of(x.transpose(1, 2)), x.size(3)); }

/// Returns the mean of each block of a head's rows.
std::vector<Exact> pooled(std::span<const Exact> rows, int64_t block) {
  std::vector<Exact> means(divide_up(std::ssize(rows), block), Exact(rows[0].size()));
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    const auto count = static_cast<double>(std::min(block, std::ssize(rows) - (i / block * block)));
    for (size_t d = 0; d < rows[i].size(); ++d) means[i / block][d] += rows[i][d] / count;
  }
  return means;
}

class LossyAttention : public DeviceTest {
 protected:
  /// Returns the result for one query in every `step`, and the exact result in which each key that was not chosen, and
  /// its value, are replaced by the means of their run.
  std::pair<Tensor, Exact> attend(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionLoss& loss,
                                  int64_t step) {
    const int64_t dim = q.size(3);
    const op::Blocks blocks = blocks_for_tokens(q.size(1));
    const bool is_sparse = loss_taken(loss, placement(), q.size(1), dim).kept_share < 1;
    const Tensor choice = is_sparse ? choose_blocks(q, k, loss.kept_share).kept : Tensor();
    const std::vector<int32_t> kept = is_sparse ? elements_of<int32_t>(choice) : std::vector<int32_t>();
    const auto sees = [&](int64_t row, int64_t key) {
      if (!is_sparse) return true;
      const int64_t query_block = (row / q.size(1) * choice.size(2)) + (row % q.size(1) / blocks.queries);
      return std::ranges::binary_search(std::span(kept).subspan(query_block * choice.size(3), choice.size(3)),
                                        key / blocks.keys);
    };

    const std::vector<Exact> queries = head_rows(q);
    const std::vector<Exact> keys = head_rows(k);
    const std::vector<Exact> values = head_rows(v);
    Exact y;
    for (int64_t row = step - 1; row < std::ssize(queries); row += step) {
      const int64_t first = row / q.size(1) * k.size(1);
      const auto means_of = [&](const std::vector<Exact>& rows) {
        return is_sparse ? pooled(std::span(rows).subspan(first, k.size(1)), blocks.keys / 4) : std::vector<Exact>();
      };
      const std::vector<Exact> key_means = means_of(keys);
      const std::vector<Exact> value_means = means_of(values);
      Exact scores(k.size(1));
      for (int64_t i = 0; i < k.size(1); ++i) {
        scores[i] = dot(queries[row], sees(row, i) ? keys[first + i] : key_means[4 * i / blocks.keys]) / std::sqrt(dim);
      }
      softmax_in_place(scores);
      y.resize(y.size() + dim);
      for (int64_t i = 0; i < k.size(1); ++i) {
        const Exact& value = sees(row, i) ? values[first + i] : value_means[4 * i / blocks.keys];
        for (int64_t d = 0; d < dim; ++d) y[y.size() - dim + d] += scores[i] * value[d];
      }
    }
    const Tensor place = with_gaps(zeros(q.spec(), device()), 8);
    lossy_attention(q, k, v, loss, place);
    return {place.transpose(1, 2).flatten(0, 2).unflatten(0, {-1, step}).select(1, step - 1), y};
  }

  /// The scores are normal, with a standard deviation of `spread`. The errors are independent, so their squares add.
  static double eight_bit_error(double spread) {
    const double values = 0x1p-4 / std::numbers::sqrt3;  // e4m3's error, at the bottom of a binade
    // The weights are rounded to eighths of a binade, which are treated as evenly spaced.
    const double weights = std::hypot(std::numbers::ln2 / 8 / std::sqrt(12), 0.02);
    // The scores' error comes from int8 steps, with an amax of 5 standard deviations.
    const double scores = spread * std::numbers::sqrt2 * (5.0 / 127) / std::sqrt(12);
    return std::hypot(values, weights, scores);
  }

  void check_eight_bit(const Tensor& q, const Tensor& k, const Tensor& v, float share, int64_t step,
                       double spread = 1) {
    const auto [result, exact] = attend(q, k, v, {true, share}, step);
    EXPECT_LE(relative_error(values_of(result), exact), eight_bit_error(spread))
        << fmt::format("q {}, k {}", q.shape(), k.shape());
  }

  /// Returns a head size that the CUDA kernels take, or a small one elsewhere, where that would be slow.
  static int64_t wide() { return GetParam().platform == "cuda" ? 128 : 16; }
};
UPSLOPE_ON_EVERY_DEVICE(LossyAttention, true);

TEST_P(LossyAttention, KeepsTheDiagonalAndTheBestBlocks) {
  // [tokens, blocks kept]
  for (const Shape& size : {Shape{480, 9}, {203, 4}, {70, 3}, {2700, 7}}) {
    const int64_t tokens = size[0];
    const int64_t count = size[1];
    const auto [q, k] = random({2, tokens, 4, 16}).chunk<2>(2);
    const op::Blocks blocks = blocks_for_tokens(tokens);
    const std::vector<Exact> queries = head_rows(q);
    const std::vector<Exact> keys = head_rows(k);
    std::vector<int32_t> best;
    for (int64_t first = 0; first < std::ssize(queries); first += tokens) {
      const std::vector<Exact> query_means = pooled(std::span(queries).subspan(first, tokens), blocks.queries / 4);
      const std::vector<Exact> key_means = pooled(std::span(keys).subspan(first, tokens), blocks.keys / 4);
      std::vector<Exact> weights;
      for (const Exact& query : query_means) {
        Exact& row = weights.emplace_back();
        for (const Exact& key : key_means) row.push_back(dot(query, key) / 4);
        softmax_in_place(row);
      }
      const std::vector<Exact> of_blocks = pooled(weights, 4);
      for (int64_t query_block = 0; query_block < std::ssize(of_blocks); ++query_block) {
        std::vector<int32_t> order(divide_up(tokens, blocks.keys));
        std::iota(order.begin(), order.end(), 0);
        const auto priority = [&](int32_t block) {
          const bool is_forced =
              block * blocks.keys / blocks.queries == query_block || (block + 1) * blocks.keys > tokens;
          if (is_forced) return HUGE_VAL;
          const auto parts = std::span(of_blocks[query_block]).subspan(int64_t{4} * block, 4);
          return std::reduce(parts.begin(), parts.end());
        };
        std::ranges::sort(order, std::greater(), priority);
        std::sort(order.begin(), order.begin() + count);
        best.insert(best.end(), order.begin(), order.begin() + count);
      }
    }
    EXPECT_EQ(elements_of<int32_t>(choose_blocks(q, k, 0.3F).kept), best) << tokens << " tokens";
  }
}

TEST_P(LossyAttention, OfEqualBlocksKeepsTheEarlier) {
  const Tensor x = zeros({{1, 96, 1, 8}, dtype()}, device());
  EXPECT_EQ(elements_of<int32_t>(choose_blocks(x, x, 0.5F).kept), (std::vector{0, 1, 2, 0, 2, 3, 0, 4, 5}));
}

TEST_P(LossyAttention, IsExactOverTheKeptBlocksAndTheMeans) {
  // [batch, tokens, heads, dim, step]
  for (const Shape& s : {Shape{1, 480, 2, 64, 5},
                         {2, 203, 2, 24, 7},
                         {1, 2560, 1, wide(), 40},
                         {2, 2457, 2, wide(), 91},
                         {1, 2100, 1, wide() / 2, 30},
                         {2, 2100, 2, GetParam().platform == "npu" && dtype() != DType::f32 ? 64 : 8, 300}}) {
    const auto [q, k, v] = random({s[0], s[1], 3 * s[2], s[3]}).chunk<3>(2);
    const auto [result, exact] = attend(q, k, v, {.kept_share = 0.3F}, s[4]);
    EXPECT_TRUE(is_close(result, exact)) << s[1] << " tokens";
  }
}

TEST_P(LossyAttention, SaysWhatItTakes) {
  const AttentionLoss taken = loss_taken({true, 0.3F}, placement(), 32760, 128);
  if (GetParam().platform == "cuda") {
    EXPECT_EQ(taken.eight_bit, taken.kept_share < 1);  // A card has both or neither.
  } else {
    EXPECT_FALSE(taken.eight_bit);
    EXPECT_EQ(taken.kept_share, 77.0F / 256);
  }
  EXPECT_EQ(loss_taken({.kept_share = 0.3F}, placement(), 40, 128).kept_share, 1);
  EXPECT_THROW(loss_taken({.kept_share = 0}, placement(), 480, 128), ArgumentError);
}

TEST_P(LossyAttention, IsExactWhereItTakesNoLoss) {
  const Tensor q = random({1, 200, 2, 24});
  const auto [k, v] = random({2, 300, 2, 24}).chunk<2>(0);
  EXPECT_EQ(values_of(lossy_attention(q, k, v, {true, 0.3F})), values_of(attention(q, k, v)));
}

MARK(needs_8_bit_attention);
TEST_P(LossyAttention, InEightBitsOnAndOffTheTiles) {
  // [batch, queries, keys, heads, step]
  for (const Shape& s : {Shape{1, 256, 128, 1, 1},
                         {2, 200, 1, 2, 1},
                         {2, 261, 515, 2, 1},
                         {1, 9000, 270, 5, 90},
                         {1, 64, 32760, 1, 1}}) {
    const auto [k, v] = random({s[0], s[2], 2 * s[3], 128}).chunk<2>(2);
    check_eight_bit(random({s[0], s[1], s[3], 128}), k, v, 1, s[4]);
  }
  const auto [q, k, v] = random({2, 2457, 6, 128}).chunk<3>(2);
  check_eight_bit(q, k, v, 0.3F, 13);
}

MARK(needs_8_bit_attention);
TEST_P(LossyAttention, InEightBitsWithNarrowHeads) {
  const auto [q, k, v] = random({1, 2145, 6, 64}).chunk<3>(2);
  for (const float share : {1.0F, 0.3F}) check_eight_bit(q, k, v, share, 13);
}

// The scale of the one large channel must not coarsen the others.
MARK(needs_8_bit_attention);
TEST_P(LossyAttention, InEightBitsWithALargeChannelOfValues) {
  const auto [q, k, v] = random({1, 300, 3, 128}).chunk<3>(2);
  fill(v.narrow(3, 0, 1), 300);
  auto [result, exact] = attend(q, k, v, {.eight_bit = true}, 1);
  Exact values = values_of(result);
  for (size_t i = 0; i < exact.size(); i += 128) values[i] = exact[i] = 0;
  EXPECT_LE(relative_error(values, exact), eight_bit_error(1));
}

// The result is nearly zero, so its error is measured against the values, whose deviation is 1.
MARK(needs_8_bit_attention);
TEST_P(LossyAttention, InEightBitsWithASinkWhoseValueIsSmall) {
  const Tensor q = random({1, 300, 1, 128}, 1, 0.3);
  const auto [k, v] = random({2, 300, 1, 128}).chunk<2>(0);
  fill(k.narrow(1, 0, 1), 3);
  fill(v.narrow(1, 0, 1), 0.01F);
  const auto [result, exact] = attend(q, k, v, {.eight_bit = true}, 1);
  const double size = std::sqrt(dot(exact, exact) / static_cast<double>(exact.size()));
  EXPECT_LE(relative_error(values_of(result), exact) * size, 0.015);
}

// Every query prefers the first 16 blocks, so all the means in a tile of 64 are masked.
MARK(needs_8_bit_attention);
TEST_P(LossyAttention, InEightBitsOrSixteenWithARunOfKeptBlocks) {
  const Tensor q = random({1, 4400, 1, 128}, 1, 0.3);
  const auto [k, v] = random({2, 4400, 1, 128}).chunk<2>(0);
  copy(k.narrow(1, 0, 2048) + 0.3F, k.narrow(1, 0, 2048));
  check_eight_bit(q, k, v, 0.55F, 40);
  const auto [result, exact] = attend(q, k, v, {.kept_share = 0.55F}, 40);
  EXPECT_TRUE(is_close(result, exact));
}

MARK(needs_8_bit_attention);
TEST_P(LossyAttention, InEightBitsWithALargeKeyOffset) {
  const auto [q, k, v] = random({2, 2457, 6, 128}).chunk<3>(2);
  for (const float share : {1.0F, 0.3F}) check_eight_bit(q, k + random({2, 1, 2, 128}, 40), v, share, 13);
}

MARK(needs_8_bit_attention);
TEST_P(LossyAttention, InEightBitsWithSharpScores) {
  const auto [q, k, v] = random({1, 700, 3, 128}).chunk<3>(2);
  for (const float spread : {0.0F, 8.0F, 60.0F}) check_eight_bit(spread * q, k, v, 1, 1, spread);
}

// Each background key has 2^-16 of the first key's weight, which e4m3 cannot hold at the same scale. Together they have
// a third of the total weight.
MARK(needs_8_bit_attention);
TEST_P(LossyAttention, InEightBitsKeepsAFaintBackground) {
  const Tensor k = zeros({{1, 32760, 1, 128}, dtype()}, device());
  const Tensor v = random(k.shape(), 0.5, 1);
  fill(k.narrow(1, 0, 1), 1);
  fill(v.narrow(1, 0, 1), 0);
  check_eight_bit(random({1, 16, 1, 128}, 0.01, 1), k, v, 1, 1);
}

// The weights' error is twice fp16's rounding error at a score of a few standard deviations.
MARK(needs_fp16_attention);
TEST_P(LossyAttention, InFp16StaysClose) {
  for (const int64_t tokens : {4096, 4100}) {
    const auto [q, k, v] = random({1, tokens, tokens == 4096 ? 3 : 6, 128}, 1, 0.2).chunk<3>(2);
    const auto [result, exact] = attend(q, k, v, {.in_fp16 = true}, tokens == 4096 ? 256 : 410);
    EXPECT_LE(relative_error(values_of(result), exact), std::hypot(0x1p-10, dtype() == DType::bf16 ? 0x1p-8 : 0x1p-11));
  }
}

MARK(needs_fp8_results);
TEST_P(LossyAttention, InFp8IsTheNearestToWhatItGivesOtherwise) {
  for (const Shape& s : {Shape{2, 261, 3, 128}, {1, 2457, 2, 128}, {2, 500, 3, 64}, {1, 37, 2, 24}}) {
    const auto [q, k, v] = random(s.with(2, 3 * s[2])).chunk<3>(2);
    const int64_t width = s[2] * s[3];
    const Tensor least = clamp(random_f32({s[0], s[1], 1}, 0.05), 0, 1);
    const double most = peak_of(values_of(v)) / 448;
    for (const AttentionLoss& loss : {AttentionLoss{}, {true, 1}, {false, 0.3F}, {true, 0.3F}}) {
      SCOPED_TRACE(fmt::format("{}, {}, {}", s, loss.eight_bit, loss.kept_share));
      const Exact wide = values_of(lossy_attention(q, k, v, loss));
      const Tensor place = Tensor({{s[0], s[1], width + 32}, DType::fp8}, device()).narrow(2, 16, width);
      const Tensor scales = attention_in_fp8(q, k, v, loss, {place, least}).scales;
      expect_rounded({place, scales}, wide, 0x1p-8);
      const Exact floors = values_of(least);
      const Exact chosen = values_of(scales);
      for (size_t i = 0; i < chosen.size(); ++i) {
        ASSERT_GE(chosen[i], floors[i] * (1 - 1e-6));
        ASSERT_LE(chosen[i], std::max(floors[i], most) * (1 + 0x1p-8));
      }
      expect_rounded(attention_in_fp8(q, k, v, loss), wide, 0x1p-8);
    }
    expect_rounded(attention_in_fp8(q, k, v, {}, {}, 300), values_of(attention(q, k, v, {.last_key_copies = 300})),
                   0x1p-8);
  }
}

MARK(needs_fp8);
TEST_P(LossyAttention, InFp8KeepsZeros) {
  const Tensor q = random({1, 70, 1, 128});
  for (const bool eight_bit : {false, true}) {
    EXPECT_EQ(meaning_of(attention_in_fp8(q, q, 0 * q, {eight_bit})), Exact(q.count()));
  }
}

// The mean of this many values is far below the largest value, which sets the scale.
MARK(needs_fp8);
TEST_P(LossyAttention, InFp8KeepsAnEvenMeanOfManyValues) {
  const Tensor q = random({1, 16, 1, 128}, 0.5);
  const auto [k, v] = random({2, 32760, 1, 128}).chunk<2>(0);
  EXPECT_LT(relative_error(meaning_of(attention_in_fp8(q, k, v, {})), attend(q, k, v, {}, 1).second),
            0x1p-4 / std::numbers::sqrt3);
}

TEST_P(LossyAttention, NanIsNotLost) {
  for (const int which : {0, 1, 2}) {
    const auto x = random({1, 300, 3, 128}).chunk<3>(2);
    fill(x[which].narrow(1, 201, 1).narrow(3, 5, 1), NAN);
    EXPECT_FALSE(all_finite(lossy_attention(x[0], x[1], x[2], {true, 0.3F})));
    if (!can_quantize(placement(), DType::fp8)) continue;
    for (const bool eight_bit : {false, true}) {
      const Quantized y = attention_in_fp8(x[0], x[1], x[2], {eight_bit});
      EXPECT_FALSE(all_finite(linear(y, quantize(random({32, 128}), DType::fp8), {}, {}, dtype())));
    }
  }
}

TEST_P(LossyAttention, PassesTheCrossCheck) {
  const auto x = random({1, 2500, 3, wide()}).chunk<3>(2);
  CrossCheck cross_check(open_device("cpu"));
  cross_check.watch([&] { lossy_attention(x[0], x[1], x[2], {true, 0.3F}); }, false);
  if (can_quantize(placement(), DType::fp8)) {
    cross_check.watch([&] { attention_in_fp8(x[2], x[1], x[0], {true, 0.5F}); }, false);
  }
  EXPECT_FALSE(cross_check.rows().empty());
  for (const CrossCheck::Row& row : cross_check.rows()) EXPECT_TRUE(row.passed()) << row.op << row.failure;
}

TEST(LossyAttentionShapes, NeedNoMemory) {
  ShapeDevice device(false);
  const Tensor x({{1, 32760, 12, 128}, DType::bf16}, device);
  EXPECT_EQ(choose_blocks(x, x, 0.3F).kept.shape(), (Shape{1, 12, 128, 77}));
  EXPECT_EQ(lossy_attention(x, x, x, {true, 0.3F}).shape(), x.shape());
  EXPECT_EQ(attention_in_fp8(x, x, x, {true, 0.3F}).values.shape(), (Shape{1, 32760, 1536}));
  EXPECT_THROW(attention_in_fp8(x, x, x, {.eight_bit = true}, {}, 2), ArgumentError);
}

}  // namespace
}  // namespace upslope::test
