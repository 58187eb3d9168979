// Attention and convolution through cuDNN.

#include "cuda/cudnn_graphs.h"
#include "cuda/epilogue.h"
#include "cuda/kernels.h"
#include "cuda/runtime.h"
#include "upslope/core/copy.h"
#include "upslope/core/error.h"
#include "upslope/core/training_attributes.h"

namespace upslope::cuda {
namespace {

constexpr int64_t widest_head = 128;  // on every supported card

/// Whether cuDNN can reach x [batch, tokens, heads, dim] where it is.
bool is_reachable(const Tensor& x) {
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.size(axis) > 1 && x.stride(axis) == 0) return false;
  }
  return has_aligned_rows(x);
}

/// As [batch, heads, tokens, dim]: a view if it is reachable. cuDNN looks at the strides of axes of size 1 too.
Tensor by_head(const Tensor& x) {
  const Tensor stored = is_reachable(x) ? x : packed(x, x.dtype());
  Shape strides = stored.strides();
  for (int axis = 2; axis >= 0; --axis) {
    if (x.size(axis) == 1) strides[axis] = strides[axis + 1] * x.size(axis + 1);
  }
  return stored.strided(x.shape(), strides, stored.offset()).transpose(1, 2);
}

/// Where cuDNN writes a result that is wanted in `place`.
Tensor staged(const Tensor& place) { return is_reachable(place) ? place : Tensor(place.spec(), place.device()); }

void deliver(const Tensor& result, const Tensor& place) {
  if (result.data() != place.data()) copy(result, place);
}

// What is declined runs composed, a band of queries at a time.
bool attention(const op::Attention& op, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& bias,
               const Tensor& y, const Tensor& log_sum_exp) {
  if (q.dtype() == DType::f32 || bias || q.size(3) % 8 != 0 || q.size(3) > widest_head) return false;
  if (!has_aligned_rows(y)) return false;
  return cudnn_attention({.scale = op.scale,
                          .q = by_head(q),
                          .k = by_head(repeat_last(k, 1, op.last_key_copies)),
                          .v = by_head(repeat_last(v, 1, op.last_key_copies)),
                          .y = by_head(y),
                          .log_sum_exp = log_sum_exp});
}

/// The window in cuDNN's terms, if it has them. Every query then sees a key.
std::optional<Band> band_of(const op::MaskedAttention& op, int64_t queries, int64_t keys) {
  const op::Window& window = op.window;
  const bool hides_earlier = window.before >= 0 && window.before < queries - 1 + window.diagonal;
  const bool hides_later = window.after >= 0 && window.after < keys - 1 - window.diagonal;
  if (hides_earlier && queries > keys) return std::nullopt;
  const auto about = [&](int64_t diagonal) -> std::optional<Band> {
    Band band{.from_bottom_right = diagonal != 0};
    const int64_t shift = window.diagonal - diagonal;
    if ((hides_earlier && window.before < shift) || (hides_later && window.after < -shift)) return std::nullopt;
    if (hides_earlier) band.before = static_cast<int>(window.before - shift);
    if (hides_later) band.after = static_cast<int>(window.after + shift);
    return band;
  };
  const bool ends_in_corner = hides_later && queries < keys && window.diagonal == keys - queries;
  return about(ends_in_corner && op.dropout == 0 ? window.diagonal : 0);
}

/// Both passes decide by this, since they must drop the same weights.
std::optional<CudnnAttention> call_of(const op::MaskedAttention& op, const Tensor& q, const Tensor& k, const Tensor& v,
                                      const Tensor& bias) {
  const auto suits = [&](const Tensor& x) {
    const int64_t widest = op.dropout > 0 ? widest_head : 2 * widest_head;  // which only some cards have
    return x.count() > 0 && x.size(1) > 1 && x.size(1) < INT32_MAX / 2 && x.size(3) % 8 == 0 && x.size(3) <= widest;
  };
  if (q.dtype() == DType::f32 || bias || op.scale <= 0 || !suits(q) || !suits(k) || !suits(v)) return std::nullopt;
  const std::optional<Band> band = band_of(op, q.size(1), k.size(1));
  if (!band || op.dropout >= 1 || (op.dropout > 0 && q.size(3) != v.size(3))) return std::nullopt;
  return CudnnAttention{op.scale, *band, op.dropout, op.seed, by_head(q), by_head(k), by_head(v), {}, {}};
}

/// With dropout it is too late for that: the composed form would drop other weights than the other pass does.
bool decline(const op::MaskedAttention& op, std::string_view reason) {
  require<Error>(op.dropout == 0,
                 "attention with dropout: {}. Set UPSLOPE_COMPOSE=masked_attention,attention_backward to do without it",
                 reason);
  return false;
}

bool masked_attention(const op::MaskedAttention& op, const Tensor& q, const Tensor& k, const Tensor& v,
                      const Tensor& bias, const Tensor& y, const Tensor& log_sum_exp) {
  std::optional<CudnnAttention> call = call_of(op, q, k, v, bias);
  if (!call) return false;
  const Tensor result = staged(y);
  const bool is_in_place = log_sum_exp.is_contiguous() && has_aligned_rows(log_sum_exp.flatten(0, 2));
  call->y = by_head(result);
  call->log_sum_exp = is_in_place ? packed(log_sum_exp, DType::f32) : Tensor(log_sum_exp.spec(), y.device());
  if (!cudnn_attention(*call)) return decline(op, "cuDNN has no kernel for these arguments");
  deliver(result, y);
  deliver(call->log_sum_exp, log_sum_exp);
  return true;
}

bool attention_backward(const op::AttentionBackward& op, const Tensor& dy, const Tensor& q, const Tensor& k,
                        const Tensor& v, const Tensor& bias, const Tensor& y, const Tensor& log_sum_exp,
                        const Tensor& dlog_sum_exp, const Tensor& dq, const Tensor& dk, const Tensor& dv,
                        const Tensor& /*dbias*/) {
  std::optional<CudnnAttention> call = call_of(op.forward, q, k, v, bias);
  if (!call) return false;
  if (dlog_sum_exp) return decline(op.forward, "cuDNN takes no gradient of the log-sum-exp");
  call->y = by_head(y);
  call->log_sum_exp = packed(log_sum_exp, DType::f32);
  const std::array results{staged(dq), staged(dk), staged(dv)};
  if (!cudnn_attention_backward(*call, by_head(dy), {by_head(results[0]), by_head(results[1]), by_head(results[2])})) {
    return decline(op.forward, "cuDNN has no backward kernel for these arguments");
  }
  deliver(results[0], dq);
  deliver(results[1], dk);
  deliver(results[2], dv);
  return true;
}

bool convolution(const op::Convolution& op, const Tensor& x, const Tensor& weight, const Tensor& bias,
                 const Tensor& residual, const Tensor& y) {
  const auto named = [&](const Tensor& tensor) { return packed(tensor, x.dtype()).permute({0, 4, 1, 2, 3}); };
  if (!cudnn_convolution(op, named(x), named(weight), named(y))) return false;
  finish_in_place(y, packed(bias, x.dtype()), {}, packed(residual, x.dtype()));
  return true;
}

}  // namespace

void add_cudnn_kernels(KernelTable& table) {
  table.add(attention, KernelTable::Outputs::any_strides);
  table.add(masked_attention, KernelTable::Outputs::any_strides);
  table.add(attention_backward, KernelTable::Outputs::any_strides);
  table.add(convolution);
}

}  // namespace upslope::cuda
