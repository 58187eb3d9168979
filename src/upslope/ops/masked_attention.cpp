#include "upslope/ops/masked_attention.h"

#include <algorithm>
#include <cmath>

#include "upslope/core/copy.h"
#include "upslope/core/dispatch.h"
#include "upslope/ops/checks.h"
#include "upslope/ops/dropout.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/linear.h"
#include "upslope/ops/reduce.h"
#include "upslope/ops/tape.h"

namespace upslope {
namespace {

constexpr float unseen = op::MaskedAttention::unseen;

/// Sets fp32 scores [..., queries, keys] to minus infinity outside the window. The first row is query `first`.
Tensor apply_window(const op::Window& window, int64_t first, const Tensor& scores) {
  if (!window.hides()) return scores;
  const Tensor ahead = arange(0, scores.size(-1), scores.device()) -
                       arange(first + window.diagonal, scores.size(-2), scores.device()).unsqueeze(1);
  const auto beyond = [](const Tensor& distance, int64_t reach) {
    return above(distance, reach < 0 ? INFINITY : static_cast<float>(reach));
  };
  return scores + bias_of_mask(beyond(ahead, window.after) + beyond(-1 * ahead, window.before));
}

/// Returns the softmax and log-sum-exp. A row's exponentials sum to at least 1, or to 0 if it is fully masked.
std::array<Tensor, 2> safe_softmax(const Tensor& scores) {
  const Tensor peak = clamp(row_max(scores), unseen, INFINITY);
  const Tensor weights = exp(scores - peak);
  const Tensor sum = clamp(row_sum(weights), 0.5F, INFINITY);
  return {weights / sum, peak + log(sum)};
}

/// A chunk of one sample's queries, which bounds the memory of the scores.
struct QueryChunk {
  const op::MaskedAttention& how;
  int64_t sample;
  int64_t first;
  int64_t count;
  int64_t heads;
  int64_t groups;

  template <class Visit>
  static void for_each(const op::MaskedAttention& how, const Tensor& q, const Tensor& k, const Visit& visit) {
    const int64_t chunk = std::max<int64_t>((int64_t{1} << 25) / (q.size(2) * k.size(1)), 1);
    for (int64_t sample = 0; sample < q.size(0); ++sample) {
      for (int64_t first = 0; first < q.size(1); first += chunk) {
        visit(QueryChunk{how, sample, first, std::min(chunk, q.size(1) - first), q.size(2), k.size(2)});
      }
    }
  }

  /// These return the chunk's slice of [batch, heads, queries, ...] and of [batch, queries, heads, dim].
  Tensor of(const Tensor& x) const { return x.select(0, sample).narrow(1, first, count); }
  Tensor of_tokens(const Tensor& x) const { return of(x.transpose(1, 2)); }
  /// Returns this sample's keys or values as [groups, keys, dim].
  Tensor of_keys(const Tensor& x) const { return x.select(0, sample).transpose(0, 1); }
  /// Stacks the heads of each GQA group into one matrix.
  Tensor grouped(const Tensor& x) const { return x.reshape({groups, heads / groups * count, x.size(2)}); }

  /// [heads, queries, n] times [groups, n, m].
  Tensor times(const Tensor& rows, const Tensor& matrices, DType output) const {
    return matmul(grouped(cast(rows, matrices.dtype())), matrices, output).reshape({heads, count, matrices.size(2)});
  }

  Tensor scores(const Tensor& q, const Tensor& k, const Tensor& bias) const {
    const Tensor scaled = how.scale * times(of_tokens(q), of_keys(k).transpose(1, 2), DType::f32);
    return apply_window(how.window, first, bias ? scaled + of(bias) : scaled);
  }

  Tensor dropped(const Tensor& weights) const {
    return dropout(weights, how.dropout,
                   how.seed ^ (((static_cast<uint64_t>(sample) << 32) + first) * 0xd1342543de82ef95));
  }
};

}  // namespace

namespace op {

static Spec infer(const SoftmaxBackward& /*op*/, const Tensor& dy, const Tensor& y) {
  require_spec("dy", dy, y.spec(), y);
  return y.spec();
}

static Tensor compose(const SoftmaxBackward& op, const Tensor& dy, const Tensor& y) {
  const Tensor weights = cast(y, DType::f32);
  const Tensor weighed = weights * cast(dy, DType::f32);
  return cast(op.scale * (weighed - weights * row_sum(weighed)), y.dtype());
}

static Spec infer(const MaskedSoftmax& /*op*/, const Tensor& x, const Tensor& hidden) {
  require_rank("x", x, 4, "batch, heads, queries, keys");
  require(!hidden || hidden.dtype() == DType::u8, "the mask is {}, but must be uint8 or bool", hidden.dtype());
  return x.spec();
}

static Tensor compose(const MaskedSoftmax& op, const Tensor& x, const Tensor& hidden) {
  const Tensor scaled = op.scale * cast(x, DType::f32);
  return cast(safe_softmax(apply_window(op.window, 0, hidden ? scaled + bias_of_mask(hidden) : scaled))[0], x.dtype());
}

static uint32_t saved(Saves<MaskedSoftmax> /*op*/) { return 0b100; }

static void backward(const MaskedSoftmax& op, BackwardContext& ctx) {
  ctx.give(0, dispatch(SoftmaxBackward{op.scale}, ctx.gradient(), ctx.output(0)));
}

static Specs<2> infer(const MaskedAttention& op, const Tensor& q, const Tensor& k, const Tensor& v,
                      const Tensor& bias) {
  require_rank("q", q, 4, "batch, queries, heads, dim");
  require_rank("k", k, 4, "batch, keys, groups, dim");
  require_rank("v", v, 4, "batch, keys, groups, dim");
  require_spec("k", k, {q.shape().with(1, k.size(1)).with(2, k.size(2)), q.dtype()}, q);
  require_spec("v", v, {k.shape().with(3, v.size(3)), q.dtype()}, q);
  require(k.shape().without(0).count() > 0, "k {} has no keys", k.shape());
  require(q.size(2) % k.size(2) == 0, "the heads of q {} do not divide among the groups of k {}", q.shape(), k.shape());
  require(op.dropout >= 0 && op.dropout < 1, "the dropout is {}, but must be 0 or more and below 1", op.dropout);
  const Shape rows{q.size(0), q.size(2), q.size(1)};
  if (bias) require_spec("bias", bias, {{rows[0], rows[1], rows[2], k.size(1)}, DType::f32}, q);
  return {Spec{q.shape().with(3, v.size(3)), q.dtype()}, Spec{rows, DType::f32}};
}

static double flops(const MaskedAttention& /*op*/, const Tensor& q, const Tensor& k, const auto&... /*rest*/) {
  return 4.0 * static_cast<double>(q.count()) * static_cast<double>(k.size(1));
}

static std::array<Tensor, 2> compose(const MaskedAttention& op, const Tensor& q, const Tensor& k, const Tensor& v,
                                     const Tensor& bias) {
  const Tensor y({q.shape().with(3, v.size(3)), q.dtype()}, q.device());
  const Tensor log_sum_exp({{q.size(0), q.size(2), q.size(1)}, DType::f32}, q.device());
  QueryChunk::for_each(op, q, k, [&](const QueryChunk& chunk) {
    const auto [weights, logs] = safe_softmax(chunk.scores(q, k, bias));
    copy(chunk.times(chunk.dropped(weights), chunk.of_keys(v), q.dtype()), chunk.of_tokens(y));
    copy(logs.select(2, 0), chunk.of(log_sum_exp));
  });
  return {y, log_sum_exp};
}

static uint32_t saved(Saves<MaskedAttention> /*op*/) { return 0b111111; }

static void backward(const MaskedAttention& op, BackwardContext& ctx) { backprop_attention(op, ctx); }

static Specs<4> infer(const AttentionBackward& op, const Tensor& dy, const Tensor& q, const Tensor& k, const Tensor& v,
                      const Tensor& bias, const Tensor& y, const Tensor& log_sum_exp, const Tensor& dlog_sum_exp) {
  infer(op.forward, q, k, v, bias);
  require_spec("y", y, {q.shape().with(3, v.size(3)), q.dtype()}, q);
  require_spec("dy", dy, y.spec(), q);
  require_spec("log_sum_exp", log_sum_exp, {{q.size(0), q.size(2), q.size(1)}, DType::f32}, q);
  if (dlog_sum_exp) require_spec("its gradient", dlog_sum_exp, log_sum_exp.spec(), q);
  return {q.spec(), k.spec(), v.spec(), op.wants_bias ? std::optional(bias.spec()) : std::nullopt};
}

static double flops(const AttentionBackward& op, const Tensor& /*dy*/, const Tensor& q, const Tensor& k,
                    const auto&... /*rest*/) {
  return 2.5 * flops(op.forward, q, k);
}

static std::array<Tensor, 4> compose(const AttentionBackward& op, const Tensor& dy, const Tensor& q, const Tensor& k,
                                     const Tensor& v, const Tensor& bias, const Tensor& y, const Tensor& log_sum_exp,
                                     const Tensor& dlog_sum_exp) {
  Device& device = q.device();
  const Tensor dq(q.spec(), device);
  const Tensor dk = zeros({k.shape(), DType::f32}, device);
  const Tensor dv = zeros({v.shape(), DType::f32}, device);
  const Tensor dbias = op.wants_bias ? Tensor(bias.spec(), device) : Tensor();
  QueryChunk::for_each(op.forward, q, k, [&](const QueryChunk& chunk) {
    const auto add_over_queries = [&](const Tensor& sums, const Tensor& by_key, const Tensor& rows) {
      const Tensor more =
          matmul(chunk.grouped(cast(by_key, q.dtype())).transpose(1, 2), chunk.grouped(rows), DType::f32);
      add(chunk.of_keys(sums), more, chunk.of_keys(sums));
    };
    const Tensor own_dy = chunk.of_tokens(dy);
    const Tensor weights = exp(chunk.scores(q, k, bias) - clamp(chunk.of(log_sum_exp), unseen, INFINITY).unsqueeze(2));
    const Tensor dweights = chunk.dropped(chunk.times(own_dy, chunk.of_keys(v).transpose(1, 2), DType::f32));
    Tensor mean = row_sum(cast(own_dy, DType::f32) * cast(chunk.of_tokens(y), DType::f32));
    if (dlog_sum_exp) mean = mean - chunk.of(dlog_sum_exp).unsqueeze(2);
    const Tensor dscores = weights * (dweights - mean);
    if (dbias) copy(dscores, chunk.of(dbias));
    const Tensor dproducts = op.forward.scale * dscores;
    copy(chunk.times(dproducts, chunk.of_keys(k), q.dtype()), chunk.of_tokens(dq));
    add_over_queries(dk, dproducts, chunk.of_tokens(q));
    add_over_queries(dv, chunk.dropped(weights), own_dy);
  });
  return {dq, cast(dk, k.dtype()), cast(dv, v.dtype()), dbias};
}

}  // namespace op

Tensor bias_of_mask(const Tensor& hidden) { return log(affine(cast(hidden, DType::f32), -1, 1)); }

Tensor masked_softmax(const Tensor& x, const Tensor& hidden, const op::MaskedSoftmax& how) {
  require(!hidden || broadcasts_to(hidden.shape(), x.shape()),
          "masked_softmax: the mask is {}, but must broadcast to {}", hidden.shape(), x.shape());
  return dispatch(how, x, hidden ? hidden.expand(x.shape()) : hidden);
}

std::array<Tensor, 2> masked_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& bias,
                                       const op::MaskedAttention& how) {
  if (!bias || q.rank() != 4 || k.rank() != 4) return dispatch(how, q, k, v, bias);
  const Shape scores{q.size(0), q.size(2), q.size(1), k.size(1)};
  require(broadcasts_to(bias.shape(), scores), "masked_attention: the bias or mask is {}, but must broadcast to {}",
          bias.shape(), scores);
  op::MaskedAttention biased = how;
  biased.has_other_gradients |= Tape::following({bias}) != nullptr;
  return dispatch(biased, q, k, v, bias.expand(scores));
}

std::array<Tensor, 3> attention_backward(const Tensor& dy, const std::array<Tensor, 3>& qkv, const Tensor& y,
                                         const Tensor& log_sum_exp, const op::MaskedAttention& how,
                                         const std::array<Tensor, 3>& into) {
  const auto& [q, k, v] = qkv;
  if (q.count() == 0) return {q, zeros(k.spec(), k.device()), zeros(v.spec(), v.device())};
  const auto all = dispatch_into(std::array{into[0], into[1], into[2], Tensor()}, op::AttentionBackward{how, false}, dy,
                                 q, k, v, Tensor(), y, log_sum_exp, Tensor());
  return {all[0], all[1], all[2]};
}

void backprop_attention(const op::MaskedAttention& how, BackwardContext& ctx) {
  const Tensor y = ctx.output(0);
  const Tensor dy = ctx.gradient(0) ? ctx.gradient(0) : zeros(y.spec(), y.device());
  const auto gradients = dispatch_into(std::array{ctx.place(0), ctx.place(1), ctx.place(2), Tensor()},
                                       op::AttentionBackward{how, ctx.wants(3)}, dy, ctx.input(0), ctx.input(1),
                                       ctx.input(2), ctx.input(3), y, ctx.output(1), ctx.gradient(1));
  for (size_t i = 0; i < gradients.size(); ++i) ctx.give(i, gradients[i]);
}

}  // namespace upslope
