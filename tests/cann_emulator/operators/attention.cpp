// Flash attention and its gradients. A query that sees no key gets NaN, since the pages do not say what it gets.

#include <algorithm>
#include <cmath>

#include "cann_emulator/base/arithmetic.h"
#include "cann_emulator/operators/attention_mask.h"

using namespace cann_emulator;

namespace {

/// The softmax statistics are stored this many times over for each query.
constexpr int64_t lanes = 8;
constexpr int64_t rows_at_once = 64;

/// The arguments that both operators have.
struct Problem {
  const aclTensor* query;
  const aclTensor* key;
  const aclTensor* value;
  const aclTensor* shift;
  const aclTensor* mask;
  bool has_unemulated;
  double scale;
  int64_t tokens_before;
  int64_t tokens_after;
  int64_t heads;
  const char* layout;
  int64_t inner_precise;
  int64_t sparse_mode;
};

std::vector<float> turned(const std::vector<float>& matrix, int64_t rows) {
  std::vector<float> result(matrix.size());
  const int64_t columns = std::ssize(matrix) / rows;
  for (int64_t i = 0; i < std::ssize(matrix); ++i) result[i % columns * rows + i / columns] = matrix[i];
  return result;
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
  AttentionMask mask;
  float scale;
  bool has_tokens_first = false;
  Rule rule{.min_rank = 4, .max_rank = 4, .empty = false, .in_place = false};

  Attention(Call& call, const Problem& given) : scale(static_cast<float>(given.scale)) {
    if (!given.layout) refuse(code::null_argument, "inputLayout is null");
    const std::string_view order = given.layout;
    check(order == "BSND" || order == "BNSD", "inputLayout is ", order, ", but only BSND and BNSD are emulated");
    check(!given.has_unemulated, "padding masks, prefixes and dropout are not emulated");
    check(given.inner_precise >= 0 && given.inner_precise <= 2, "innerPrecise is ", given.inner_precise,
          ", but must be from 0 to 2");
    has_tokens_first = order == "BSND";
    q = by_head(call.input("query", given.query, rule));
    rule.types = only(q.type);
    k = by_head(call.input("key", given.key, rule));
    v = by_head(call.input("value", given.value, rule));
    shift = call.input("realShift", given.shift, {.types = rule.types, .optional = true, .in_place = false});
    check_sizes(given.heads);
    mask = {call, given.mask, scores_shape(), given.sparse_mode, given.tokens_before, given.tokens_after};
    call.reserve(1 << 16);
  }

  /// Its own inverse.
  View by_head(const View& view) const { return has_tokens_first ? view.transposed(1, 2) : view; }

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

  Shape statistics_shape() const { return {q.shape[0], q.shape[1], q.shape[2], lanes}; }

  Shape result_shape() const {
    Shape shape = by_head(q).shape;
    shape[3] = v.shape[3];
    return shape;
  }

  /// `keys` are transposed. The shift is added before the scale.
  std::vector<float> scores_of(const std::vector<float>& keys, int64_t batch, int64_t head, int64_t first,
                               int64_t count) const {
    const int64_t length = k.shape[2];
    const auto part = [&](const View& view) { return read(rows_of(view, batch, head, first, count)); };
    auto scores = shift ? part(shift.expanded(scores_shape())) : std::vector<float>(count * length);
    multiply_add(part(q).data(), keys.data(), scores.data(), count, q.shape[3], length, length);
    for (float& score : scores) score *= scale;
    mask.hide(scores, batch, head, first);
    return scores;
  }

  void attend(int64_t batch, int64_t head) const {
    const int64_t length = k.shape[2];
    const int64_t shared_head = head / (q.shape[1] / k.shape[1]);
    const auto keys = read(rows_of(k, batch, shared_head, 0, length).transposed(2, 3));
    const auto values = read(rows_of(v, batch, shared_head, 0, length));
    for (int64_t first = 0; first < q.shape[2]; first += rows_at_once) {
      const int64_t count = std::min(rows_at_once, q.shape[2] - first);
      const auto part = [&](const View& view) { return rows_of(view, batch, head, first, count); };
      auto scores = scores_of(keys, batch, head, first, count);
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
    mask.verify();
    for (int64_t batch = 0; batch < q.shape[0]; ++batch)
      for (int64_t head = 0; head < q.shape[1]; ++head) attend(batch, head);
  }
};

struct AttentionGradients : Attention {
  using Attention::Attention;

  View dy;
  View dq;
  View dk;
  View dv;

  /// Writes one head's dq, and adds to its group's dk and dv.
  void pass_back(int64_t batch, int64_t head, int64_t group, float* dkeys, float* dvalues) const {
    const int64_t length = k.shape[2];
    const int64_t dim = q.shape[3];
    const int64_t width = v.shape[3];
    const auto keys = read(rows_of(k, batch, group, 0, length));
    const auto key_columns = turned(keys, length);
    const auto value_columns = turned(read(rows_of(v, batch, group, 0, length)), length);
    for (int64_t first = 0; first < q.shape[2]; first += rows_at_once) {
      const int64_t count = std::min(rows_at_once, q.shape[2] - first);
      const auto part = [&](const View& view) { return read(rows_of(view, batch, head, first, count)); };
      const auto given = part(dy);
      const auto results = part(out);
      const auto maxima = part(max);
      const auto sums = part(sum);
      auto weights = scores_of(key_columns, batch, head, first, count);
      std::vector<float> dscores(weights.size());
      multiply_add(given.data(), value_columns.data(), dscores.data(), count, width, length, length);
      for (int64_t row = 0; row < count; ++row) {
        float mean = 0;
        for (int64_t i = row * width; i < (row + 1) * width; ++i) mean += given[i] * results[i];
        for (int64_t i = row * length; i < (row + 1) * length; ++i) {
          weights[i] = std::exp(weights[i] - maxima[row * lanes]) / sums[row * lanes];
          dscores[i] = weights[i] * (dscores[i] - mean) * scale;
        }
      }
      std::vector<float> dqueries(count * dim);
      multiply_add(dscores.data(), keys.data(), dqueries.data(), count, length, dim, dim);
      write(rows_of(dq, batch, head, first, count), dqueries);
      multiply_add(turned(dscores, count).data(), part(q).data(), dkeys, length, count, dim, dim);
      multiply_add(turned(weights, count).data(), given.data(), dvalues, length, count, width, width);
    }
  }

  void run() const {
    mask.verify();
    const int64_t length = k.shape[2];
    const int64_t members = q.shape[1] / k.shape[1];
    for (int64_t batch = 0; batch < q.shape[0]; ++batch) {
      for (int64_t group = 0; group < k.shape[1]; ++group) {
        std::vector<float> dkeys(length * k.shape[3]);
        std::vector<float> dvalues(length * v.shape[3]);
        for (int64_t i = 0; i < members; ++i)
          pass_back(batch, group * members + i, group, dkeys.data(), dvalues.data());
        write(rows_of(dk, batch, group, 0, length), dkeys);
        write(rows_of(dv, batch, group, 0, length), dvalues);
      }
    }
  }
};

}  // namespace

aclnnStatus aclnnFlashAttentionScoreGetWorkspaceSize(
    const aclTensor* query, const aclTensor* key, const aclTensor* value, const aclTensor* shift,
    const aclTensor* drop_mask, const aclTensor* padding_mask, const aclTensor* mask, const aclIntArray* prefix,
    double scale, double keep_probability, int64_t tokens_before, int64_t tokens_after, int64_t heads,
    char* layout,  // NOLINT(readability-non-const-parameter): the vendor's signature
    int64_t inner_precise, int64_t sparse_mode, const aclTensor* softmax_max, const aclTensor* softmax_sum,
    const aclTensor* softmax_out, const aclTensor* out, uint64_t* size, aclOpExecutor** executor) {
  return prepare("aclnnFlashAttentionScore", size, executor, [&](Call& call) -> Work {
    Attention a(call, {query, key, value, shift, mask, drop_mask || padding_mask || prefix || keep_probability != 1,
                       scale, tokens_before, tokens_after, heads, layout, inner_precise, sparse_mode});
    a.max = call.output("softmaxMaxOut", softmax_max, a.statistics_shape(), {.types = only(ACL_FLOAT)});
    a.sum = call.output("softmaxSumOut", softmax_sum, a.statistics_shape(), {.types = only(ACL_FLOAT)});
    call.input("softmaxOutOut", softmax_out, {.optional = true});  // Reserved, and never written.
    a.out = a.by_head(call.output("attentionOutOut", out, a.result_shape(), a.rule));
    return a;
  });
}
CANN_SECOND_PHASE(aclnnFlashAttentionScore)

aclnnStatus aclnnFlashAttentionScoreGradGetWorkspaceSize(
    const aclTensor* query, const aclTensor* key, const aclTensor* value, const aclTensor* gradient,
    const aclTensor* shift, const aclTensor* drop_mask, const aclTensor* padding_mask, const aclTensor* mask,
    const aclTensor* softmax_max, const aclTensor* softmax_sum, const aclTensor* softmax_in,
    const aclTensor* attention_in, const aclIntArray* prefix, double scale, double keep_probability,
    int64_t tokens_before, int64_t tokens_after, int64_t heads,
    char* layout,  // NOLINT(readability-non-const-parameter): the vendor's signature
    int64_t inner_precise, int64_t sparse_mode, const aclTensor* dquery, const aclTensor* dkey, const aclTensor* dvalue,
    const aclTensor* dshift, uint64_t* size, aclOpExecutor** executor) {
  return prepare("aclnnFlashAttentionScoreGrad", size, executor, [&](Call& call) -> Work {
    AttentionGradients a(
        call, {query, key, value, shift, mask, drop_mask || padding_mask || prefix || keep_probability != 1, scale,
               tokens_before, tokens_after, heads, layout, inner_precise, sparse_mode});
    const auto shaped = [](const View& view, const Shape& shape) {
      check_shape(view, shape);
      return view;
    };
    a.dy = a.by_head(shaped(call.input("dy", gradient, a.rule), a.result_shape()));
    a.out = a.by_head(shaped(call.input("attentionIn", attention_in, a.rule), a.result_shape()));
    a.max = shaped(call.input("softmaxMax", softmax_max, {.types = only(ACL_FLOAT)}), a.statistics_shape());
    a.sum = shaped(call.input("softmaxSum", softmax_sum, {.types = only(ACL_FLOAT)}), a.statistics_shape());
    call.input("softmaxIn", softmax_in, {.optional = true});  // Both are reserved.
    call.input("dpseOut", dshift, {.optional = true});
    a.dq = a.by_head(call.output("dqOut", dquery, a.by_head(a.q).shape, a.rule));
    a.dk = a.by_head(call.output("dkOut", dkey, a.by_head(a.k).shape, a.rule));
    a.dv = a.by_head(call.output("dvOut", dvalue, a.by_head(a.v).shape, a.rule));
    return [a] { a.run(); };
  });
}
CANN_SECOND_PHASE(aclnnFlashAttentionScoreGrad)
