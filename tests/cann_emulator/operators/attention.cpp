// Full attention, with an optional additive shift.

#include <algorithm>

#include "cann_emulator/base/arithmetic.h"

using namespace cann_emulator;

namespace {

/// The softmax statistics are stored this many times over for each query.
constexpr int64_t lanes = 8;

/// Rows [first, first + count) of one head of a [batch, heads, rows, columns] view.
View rows_of(View view, int64_t batch, int64_t head, int64_t first, int64_t count) {
  view.offset += batch * view.strides[0] + head * view.strides[1] + first * view.strides[2];
  view.shape = {1, 1, count, view.shape[3]};
  return view;
}

/// Every view is [batch, heads, tokens, ...], whatever layout the caller used.
struct Attention {
  View q;
  View k;
  View v;
  View shift;
  View max;
  View sum;
  View out;
  float scale = 1;

  void check_sizes(int64_t heads) const {
    check(heads == q.shape[1] && heads <= 256, "headNum is ", heads, ", but query has ", q.shape[1],
          " heads, and the limit is 256");
    check(k.shape[0] == q.shape[0] && heads % k.shape[1] == 0 && k.shape[3] == q.shape[3], "as BNSD, key ", k.shape,
          " does not fit query ", q.shape);
    check(std::equal(k.shape.begin(), k.shape.end() - 1, v.shape.begin()) && v.shape[3] <= k.shape[3],
          "as BNSD, value ", v.shape, " does not fit key ", k.shape);
    check(q.shape[3] <= 768, "query has a head dimension of ", q.shape[3], ", but the limit is 768");
    check(std::max(q.shape[2], k.shape[2]) <= (1 << 20) && q.shape[0] <= (1 << 21),
          "query or key exceeds 1M tokens or 2M batches");
    const Shape full = scores_shape();
    check(!shift || shift.shape == full || shift.shape == Shape{1, heads, full[2], full[3]} ||
              shift.shape == Shape{full[0], heads, 1, full[3]},
          "realShift is ", shift.shape, ", but must be ", full, ", or that with one batch or with one row");
  }

  Shape scores_shape() const { return {q.shape[0], q.shape[1], q.shape[2], k.shape[2]}; }

  void attend(int64_t batch, int64_t head) const {
    const int64_t length = k.shape[2];
    const int64_t shared_head = head / (q.shape[1] / k.shape[1]);
    const auto keys = read(rows_of(k, batch, shared_head, 0, length).transposed(2, 3));
    const auto values = read(rows_of(v, batch, shared_head, 0, length));
    constexpr int64_t block = 64;
    for (int64_t first = 0; first < q.shape[2]; first += block) {
      const int64_t count = std::min(block, q.shape[2] - first);
      const auto part = [&](const View& view) { return rows_of(view, batch, head, first, count); };
      // The shift is added before the scale.
      auto scores = shift ? read(part(shift.expanded(scores_shape()))) : std::vector<float>(count * length);
      multiply_add(read(part(q)).data(), keys.data(), scores.data(), count, q.shape[3], length, length);
      for (float& score : scores) score *= scale;
      std::vector<float> maxima(count * lanes);
      std::vector<float> sums(count * lanes);
      for (int64_t row = 0; row < count; ++row) {
        const SoftmaxTotals totals = softmax(std::span(scores).subspan(row * length, length));
        std::fill_n(&maxima[row * lanes], lanes, totals.max);
        std::fill_n(&sums[row * lanes], lanes, totals.sum);
      }
      std::vector<float> mixed(count * v.shape[3]);
      multiply_add(scores.data(), values.data(), mixed.data(), count, length, v.shape[3], v.shape[3]);
      write(part(out), mixed);
      write(part(max), maxima);
      write(part(sum), sums);
    }
  }

  void operator()() const {
    for (int64_t batch = 0; batch < q.shape[0]; ++batch)
      for (int64_t head = 0; head < q.shape[1]; ++head) attend(batch, head);
  }
};

}  // namespace

// Without a mask, the card ignores the sparse mode and both token limits.
aclnnStatus aclnnFlashAttentionScoreGetWorkspaceSize(
    const aclTensor* query, const aclTensor* key, const aclTensor* value, const aclTensor* shift,
    const aclTensor* drop_mask, const aclTensor* padding_mask, const aclTensor* mask, const aclIntArray* prefix,
    double scale, double keep_probability, int64_t /*tokens_before*/, int64_t /*tokens_after*/, int64_t heads,
    char* layout,  // NOLINT(readability-non-const-parameter): the vendor's signature
    int64_t inner_precise, int64_t sparse_mode, const aclTensor* softmax_max, const aclTensor* softmax_sum,
    const aclTensor* softmax_out, const aclTensor* out, uint64_t* size, aclOpExecutor** executor) {
  return prepare("aclnnFlashAttentionScore", size, executor, [&](Call& call) -> Work {
    if (!layout) refuse(code::null_argument, "inputLayout is null");
    const std::string_view order = layout;
    check(order == "BSND" || order == "BNSD", "inputLayout is ", order, ", but only BSND and BNSD are emulated");
    check(!drop_mask && !padding_mask && !mask && !prefix && keep_probability == 1,
          "masks, prefixes and dropout are not emulated");
    check(inner_precise >= 0 && inner_precise <= 2, "innerPrecise is ", inner_precise, ", but must be from 0 to 2");
    check(sparse_mode >= 0 && sparse_mode <= 6, "sparseMode is ", sparse_mode, ", but must be from 0 to 6");

    const auto by_head = [&](const View& view) { return order == "BSND" ? view.transposed(1, 2) : view; };
    Rule rule{.min_rank = 4, .max_rank = 4, .empty = false, .in_place = false};
    const View given = call.input("query", query, rule);
    rule.types = only(given.type);
    Attention a;
    a.q = by_head(given);
    a.k = by_head(call.input("key", key, rule));
    a.v = by_head(call.input("value", value, rule));
    a.shift = call.input("realShift", shift, {.types = rule.types, .optional = true, .in_place = false});
    a.scale = static_cast<float>(scale);
    a.check_sizes(heads);

    const Shape statistics{a.q.shape[0], heads, a.q.shape[2], lanes};
    a.max = call.output("softmaxMaxOut", softmax_max, statistics, {.types = only(ACL_FLOAT)});
    a.sum = call.output("softmaxSumOut", softmax_sum, statistics, {.types = only(ACL_FLOAT)});
    call.input("softmaxOutOut", softmax_out, {.optional = true});  // Reserved, and never written.
    a.out = by_head(
        call.output("attentionOutOut", out, {given.shape[0], given.shape[1], given.shape[2], a.v.shape[3]}, rule));
    call.reserve(1 << 16);
    return a;
  });
}
CANN_SECOND_PHASE(aclnnFlashAttentionScore)
