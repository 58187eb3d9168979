#include "upslope/ops/lossy_attention.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "upslope/core/copy.h"
#include "upslope/core/dispatch.h"
#include "upslope/ops/attention.h"
#include "upslope/ops/checks.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/experts.h"
#include "upslope/ops/gather.h"
#include "upslope/ops/linear.h"
#include "upslope/ops/offers.h"
#include "upslope/ops/reduce.h"

namespace upslope {
namespace op {

static Spec infer(const PoolTokens& op, const Tensor& x) {
  require_rank("x", x, 4, "batch, tokens, heads, dim");
  return {{x.size(0), x.size(2), divide_up(x.size(1), op.block), x.size(3)}, DType::f32};
}

static Tensor compose(const PoolTokens& op, const Tensor& x) {
  Tensor y(infer(op, x), x.device());
  const auto pool = [&](int64_t first, int64_t blocks, int64_t size) {
    if (blocks * size == 0) return;
    const Tensor tokens = x.narrow(1, first * op.block, blocks * size).unflatten(1, {blocks, size});
    copy(row_mean(cast(tokens.permute({0, 3, 1, 4, 2}), DType::f32)).select(-1, 0), y.narrow(2, first, blocks));
  };
  pool(0, x.size(1) / op.block, op.block);
  pool(x.size(1) / op.block, 1, x.size(1) % op.block);
  return y;
}

static Spec infer(const KeepBlocks& op, const Tensor& scores) { return {scores.shape().with(3, op.kept), DType::i32}; }

static Spec infer(const SkippedBlocks& op, const Tensor& kept) {
  return {kept.shape().with(3, op.key_blocks - kept.size(3)), DType::i32};
}

static Tensor compose(const SkippedBlocks& op, const Tensor& kept) {
  const std::vector<int32_t> all_kept = downloaded<int32_t>(kept);
  std::vector<int32_t> skipped;
  for (int64_t first = 0; first < kept.count(); first += kept.size(3)) {
    std::ranges::set_difference(std::views::iota(0, static_cast<int32_t>(op.key_blocks)),
                                std::span(all_kept).subspan(first, kept.size(3)), std::back_inserter(skipped));
  }
  return Tensor::from_host(skipped, infer(op, kept).shape, kept.device());
}

/// Returns the specs of attention's result, and of its scales if it is in fp8.
static Specs<2> result_specs(const Tensor& q, bool gives_fp8, const Tensor& least) {
  if (!gives_fp8) return {q.spec(), std::nullopt};
  const Spec scales{{q.size(0), q.size(1), 1}, DType::f32};
  if (least) require_spec("least", least, scales, q);
  return {Spec{q.shape(), DType::fp8}, scales};
}

static std::array<Tensor, 2> heads_in_fp8(const Tensor& y, const Tensor& least) {
  const auto [values, scales] = quantize_to_fp8(y.flatten(2, 3), {.least_scales = least});
  return {values.reshape(y.shape()), scales};
}

static double attention_flops(const Tensor& q, int64_t keys) {
  return 4.0 * static_cast<double>(q.count()) * static_cast<double>(keys);
}

static Specs<2> infer(const LossyAttention& op, const Tensor& q, const Tensor& k, const Tensor& v,
                      const Tensor& least) {
  require_attention(q, k, v);
  require(op.last_key_copies == 1 || (op.last_key_copies > 1 && !op.eight_bit),
          "last_key_copies is {}, but must be positive, and 1 where there is a loss", op.last_key_copies);
  return result_specs(q, op.gives_fp8, least);
}

static double flops(const LossyAttention& /*op*/, const Tensor& q, const Tensor& k, const auto&... /*rest*/) {
  return attention_flops(q, k.size(1));
}

static std::array<Tensor, 2> compose(const LossyAttention& op, const Tensor& q, const Tensor& k, const Tensor& v,
                                     const Tensor& least) {
  const auto plain = [&] { return attention(q, k, v, {.scale = op.scale, .last_key_copies = op.last_key_copies}); };
  if (!op.gives_fp8) return {plain(), {}};
  const LossyAttention wide{op.scale, op.eight_bit};
  return heads_in_fp8(op.eight_bit ? dispatch(wide, q, k, v, Tensor())[0] : plain(), least);
}

/// Reshapes x [tokens, dim] to [blocks, block * dim], padded with zeros.
static Tensor in_blocks(const Tensor& x, int64_t block) {
  const Tensor padded = zeros({x.shape().with(0, round_up(x.size(0), block)), x.dtype()}, x.device());
  copy(x, padded.narrow(0, 0, x.size(0)));
  return padded.reshape({padded.size(0) / block, block * x.size(1)});
}

/// One head's attention from each block of queries to the first `keys` keys of the blocks that its row of `listed`
/// names. Every query block becomes a batch entry with a copy of those. q, k, v and the result are [tokens, dim], and
/// the log-sum-exp is [tokens].
static std::array<Tensor, 2> attend_to_listed(float scale, Blocks blocks, const std::array<Tensor, 3>& qkv,
                                              const Tensor& listed, int64_t keys) {
  const Tensor& q = qkv[0];
  const auto as_samples = [&](const Tensor& x) { return x.unflatten(1, {-1, 1, q.size(1)}); };
  const auto seen_of = [&](const Tensor& x) {
    return as_samples(gather(in_blocks(x, blocks.keys), listed).flatten(1, 2)).narrow(1, 0, keys);
  };
  const auto [y, log_sum_exp] = attention_with_log_sum_exp(as_samples(in_blocks(q, blocks.queries)), seen_of(qkv[1]),
                                                           seen_of(qkv[2]), {.scale = scale});
  return {y.flatten(0, 2).narrow(0, 0, q.size(0)), log_sum_exp.flatten(0, 2).narrow(0, 0, q.size(0))};
}

/// Calls `work` for each head of each sample of q, with a function that selects that head of a [batch, heads, ...].
static void for_each_head(const Tensor& q, const auto& work) {
  for (int64_t sample = 0; sample < q.size(0); ++sample) {
    for (int64_t head = 0; head < q.size(2); ++head) {
      work([&](const Tensor& x) { return x.select(0, sample).select(0, head); });
    }
  }
}

static Tensor heads_first(const Tensor& x) { return x.transpose(1, 2); }

static void require_kept(Blocks blocks, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& kept) {
  require_attention(q, k, v);
  require_spec("k", k, q.spec(), q);
  const Shape shape{q.size(0), q.size(2), divide_up(q.size(1), blocks.queries), kept.size(-1)};
  require(kept.dtype() == DType::i32 && kept.shape() == shape, "kept is {} {}, but must be int32 {}", kept.dtype(),
          kept.shape(), shape);
  require(kept.size(3) < divide_up(q.size(1), blocks.keys), "kept {} skips no block", kept.shape());
}

static Specs<2> infer(const KeptAttention& op, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& kept) {
  require_kept(op.blocks, q, k, v, kept);
  return {q.spec(), Spec{{q.size(0), q.size(2), q.size(1)}, DType::f32}};
}

static double flops(const KeptAttention& op, const Tensor& q, const Tensor& k, const Tensor& /*v*/,
                    const Tensor& kept) {
  return attention_flops(q, op.blocks.keys_seen(k.size(1), kept.size(3)));
}

static std::array<Tensor, 2> compose(const KeptAttention& op, const Tensor& q, const Tensor& k, const Tensor& v,
                                     const Tensor& kept) {
  const Tensor y(q.spec(), q.device());
  const Tensor log_sum_exp({{q.size(0), q.size(2), q.size(1)}, DType::f32}, q.device());
  for_each_head(q, [&](const auto& own) {
    const auto [values, total] =
        attend_to_listed(op.scale, op.blocks, {own(heads_first(q)), own(heads_first(k)), own(heads_first(v))},
                         own(kept), op.blocks.keys_seen(k.size(1), kept.size(3)));
    copy(values, own(heads_first(y)));
    copy(total, own(log_sum_exp));
  });
  return {y, log_sum_exp};
}

static Specs<2> infer(const SparseAttention& op, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& kept,
                      const Tensor& key_means, const Tensor& least) {
  require_kept(op.blocks, q, k, v, kept);
  require_spec("key_means", key_means, infer(PoolTokens{op.blocks.pooled_keys()}, k), q);
  return result_specs(q, op.gives_fp8, least);
}

static double flops(const SparseAttention& op, const Tensor& q, const Tensor& k, const Tensor& /*v*/,
                    const Tensor& kept, const auto&... /*rest*/) {
  const int64_t seen = op.blocks.keys_seen(k.size(1), kept.size(3));
  return attention_flops(q, seen + ((k.size(1) - seen) / op.blocks.pooled_keys()));
}

// The kept keys and the means are attended to apart, and merged by their log-sum-exps. Nothing is quantised.
static std::array<Tensor, 2> compose(const SparseAttention& op, const Tensor& q, const Tensor& k, const Tensor& v,
                                     const Tensor& kept, const Tensor& key_means, const Tensor& least) {
  if (op.gives_fp8) {
    const SparseAttention wide{op.scale, op.eight_bit, op.blocks};
    return heads_in_fp8(dispatch(wide, q, k, v, kept, key_means, Tensor())[0], least);
  }
  const int64_t pooled = op.blocks.pooled_keys();
  const Blocks of_means{op.blocks.queries, op.blocks.keys / pooled};
  const Tensor value_means = dispatch(PoolTokens{pooled}, v);
  const Tensor skipped = dispatch(SkippedBlocks{divide_up(k.size(1), op.blocks.keys)}, kept);
  const std::array<Tensor, 2> of_kept = dispatch(KeptAttention{op.scale, op.blocks}, q, k, v, kept);
  for_each_head(q, [&](const auto& own) {
    const auto [values, total] = attend_to_listed(
        op.scale, of_means, {own(heads_first(q)), cast(own(key_means), q.dtype()), cast(own(value_means), q.dtype())},
        own(skipped), skipped.size(3) * of_means.keys);
    const Tensor share = sigmoid((total - own(of_kept[1])) + std::log(static_cast<float>(pooled))).unsqueeze(1);
    const Tensor y = own(heads_first(of_kept[0]));
    const Tensor wide = cast(y, DType::f32);
    copy(wide + (share * (cast(values, DType::f32) - wide)), y);
  });
  return {of_kept[0], {}};
}

}  // namespace op

namespace {

int64_t blocks_kept(int64_t tokens, float share) {
  require(share > 0 && share <= 1, "lossy_attention: the kept share is {}, but must be above 0 and at most 1", share);
  const op::Blocks blocks = blocks_for_tokens(tokens);
  const int64_t all = divide_up(tokens, blocks.keys);
  const int64_t always = (blocks.queries / blocks.keys) + (tokens % blocks.keys == 0 ? 0 : 1);
  constexpr double slack = 1e-6;  // 0.3F is a little above 0.3
  const auto wanted = static_cast<int64_t>(std::ceil((share - slack) * static_cast<double>(all)));
  return std::min(std::max(wanted, always), all);
}

float scale_for(const Tensor& q) { return 1 / std::sqrt(static_cast<float>(q.size(3))); }

/// Returns the approximations in `wanted` that apply to this call, and speed up this device.
AttentionLoss loss_for(const Tensor& q, const Tensor& k, const AttentionLoss& wanted) {
  op::require_rank("lossy_attention: q", q, 4, "batch, queries, heads, dim");
  const AttentionLoss possible = k.shape() == q.shape() ? wanted : AttentionLoss{wanted.eight_bit};
  return loss_taken(possible, {&q.device(), q.dtype()}, q.size(1), q.size(3));
}

/// Returns the mean of each `block` of rows of x [batch, heads, rows, columns].
Tensor pool_rows(const Tensor& x, int64_t block) {
  const Tensor as_one_sample = x.flatten(0, 1).transpose(0, 1).unsqueeze(0);
  return dispatch(op::PoolTokens{block}, as_one_sample).select(0, 0).unflatten(0, {x.size(0), x.size(1)});
}

/// Runs the op that `loss` calls for. `dense` holds the attributes that the caller has chosen.
std::array<Tensor, 2> attend_with(const AttentionLoss& loss, const op::LossyAttention& dense,
                                  const std::array<Tensor, 3>& qkv, const Tensor& least, const Tensor& into) {
  const auto& [q, k, v] = qkv;
  if (loss.kept_share == 1) return dispatch_into(std::array{into, Tensor()}, dense, q, k, v, least);
  require(dense.last_key_copies == 1, "lossy_attention: last_key_copies is {}, but must be 1 in sparse attention",
          dense.last_key_copies);
  const auto [kept, key_means] = choose_blocks(q, k, loss.kept_share);
  const op::SparseAttention sparse{dense.scale, dense.eight_bit, blocks_for_tokens(q.size(1)), dense.gives_fp8};
  return dispatch_into(std::array{into, Tensor()}, sparse, q, k, v, kept, key_means, least);
}

}  // namespace

op::Blocks blocks_for_tokens(int64_t tokens) { return tokens < 2048 ? op::Blocks{32, 16} : op::Blocks{256, 128}; }

BlockChoice choose_blocks(const Tensor& q, const Tensor& k, float kept_share) {
  op::require_spec("k", k, q.spec(), q);
  const op::Blocks blocks = blocks_for_tokens(q.size(1));
  const int64_t parts = blocks.keys / blocks.pooled_keys();
  const Tensor query_means = dispatch(op::PoolTokens{blocks.queries / parts}, q);
  const Tensor key_means = dispatch(op::PoolTokens{blocks.pooled_keys()}, k);
  const Tensor scores = matmul(query_means.flatten(0, 1), key_means.flatten(0, 1).transpose(1, 2), DType::f32);
  const Tensor weights = softmax(scores, scale_for(q), DType::f32)[0].unflatten(0, {q.size(0), q.size(2)});
  const Tensor of_blocks = pool_rows(pool_rows(weights, parts).transpose(2, 3), parts).transpose(2, 3);
  return {dispatch(op::KeepBlocks{blocks, q.size(1), blocks_kept(q.size(1), kept_share)}, contiguous(of_blocks)),
          key_means};
}

AttentionLoss loss_taken(const AttentionLoss& wanted, Placement placement, int64_t tokens, int64_t dim) {
  const op::Blocks blocks = blocks_for_tokens(tokens);
  const auto is_offered = [&](bool eight_bit, float share) {
    return offers(*placement.device, op::OffersLossyAttention{placement.dtype, dim, eight_bit, share, blocks});
  };
  const auto kept = static_cast<float>(blocks_kept(tokens, wanted.kept_share));
  const auto all = static_cast<float>(divide_up(tokens, blocks.keys));
  const float share = kept < all && is_offered(false, kept / all) ? kept / all : 1;
  return {
      wanted.eight_bit && is_offered(true, share), share,
      wanted.in_fp16 && share == 1 && offers(*placement.device, op::OffersFp16Attention{placement.dtype, tokens, dim})};
}

Tensor lossy_attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionLoss& wanted,
                       const Tensor& into) {
  const AttentionLoss loss = loss_for(q, k, wanted);
  if (loss.is_exact()) return attention(q, k, v, {.into = into});
  return attend_with(loss, {.scale = scale_for(q), .eight_bit = loss.eight_bit, .in_fp16 = loss.in_fp16}, {q, k, v}, {},
                     into)[0];
}

Quantized attention_in_fp8(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionLoss& wanted,
                           const Fp8Place& place, int64_t last_key_copies) {
  const AttentionLoss loss = loss_for(q, k, wanted);
  const op::LossyAttention dense{scale_for(q), loss.eight_bit, true, last_key_copies, loss.in_fp16};
  const Tensor into = place.values ? place.values.unflatten(2, {q.size(2), q.size(3)}) : Tensor();
  const auto [values, scales] = attend_with(loss, dense, {q, k, v}, place.least_scales, into);
  return {values.flatten(2, 3), scales};
}

}  // namespace upslope
