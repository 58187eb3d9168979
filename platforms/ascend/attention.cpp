// Attention, its backward, and the masked softmax of its unfused form.

#include <cmath>

#include "ascend/kernels.h"
#include "ascend/operators.h"
#include "upslope/core/copy.h"
#include "upslope/core/training_attributes.h"

namespace upslope::ascend {
namespace {

/// Each row's maximum and sum come in this many.
constexpr int64_t statistic_lanes = 8;

/// Query i sees the keys from i - before to i + after.
struct Band {
  int64_t queries;
  int64_t keys;
  int64_t before;
  int64_t after;

  static Band of(const op::Window& window, int64_t queries, int64_t keys) {
    return {queries, keys, window.before < 0 ? queries : std::min(window.before - window.diagonal, queries),
            window.after < 0 ? keys : std::min(window.after + window.diagonal, keys)};
  }

  bool hides() const { return before < queries - 1 || after < keys - 1; }
  /// The operators make no promise of zeros for a query that sees no key.
  bool serves_every_query() const { return keys > 0 && after >= 0 && before >= std::max<int64_t>(queries - keys, 0); }

  /// [queries, keys]: 0 inside and `outside` elsewhere. In rows that are longer by one, the band is the first columns.
  Tensor marked(float outside, DType dtype, Device& device) const {
    const int64_t width = queries + keys + 1;
    const Tensor room({{queries + 1, width + 1}, dtype}, device);
    fill(room, outside);
    fill(room.narrow(1, 0, before + after + 1), 0);
    return room.strided({queries, keys}, {width, 1}, before);
  }

  Tensor mask(Device& device) const {
    Tensor bytes({{queries, keys}, DType::u8}, device);
    run(cann::aclnnInplaceCopy, bytes, marked(1, DType::f16, device));
    return bytes;
  }
};

/// A band, as the flash operators take it.
struct Sparsity {
  enum Mode : uint8_t { by_mask = 0, causal_from_top = 2, causal_from_bottom = 3, band_from_bottom = 4 };

  Sparsity() = default;
  Sparsity(const Band& band, Device& device) {
    constexpr int64_t side = 2048;  // of the triangle that stands for any larger mask
    if (!band.hides()) return;
    const bool is_large = std::max(band.queries, band.keys) > side;
    const int64_t shift = is_large ? band.keys - band.queries : 0;
    mask = (is_large ? Band{side, side, side, 0} : band).mask(device);
    before = band.before + shift;
    after = band.after - shift;
    if (is_large) mode = band_from_bottom;
    if (is_large && band.before >= band.queries - 1) {
      if (band.after == 0) mode = causal_from_top;
      if (after == 0) mode = causal_from_bottom;
    }
  }

  Tensor mask;
  int64_t before = INT32_MAX;
  int64_t after = INT32_MAX;
  Mode mode = by_mask;
};

bool fits_flash(const Tensor& q, int64_t keys) {
  constexpr int64_t most_tokens = 1'000'000;
  return q.size(3) <= 512 && q.size(2) <= 256 && std::max(q.size(1), keys) <= most_tokens;
}

Tensor unused_like(const Tensor& q) { return {{{0}, q.dtype()}, q.device()}; }

Tensor statistics_for(const Tensor& q) { return f32_temporary({q.size(0), q.size(2), q.size(1), statistic_lanes}, q); }

void flash(const std::array<Tensor, 3>& qkv, float scale, const Sparsity& sparsity, const Tensor& y,
           const Tensor& log_sum_exp) {
  const auto& [q, k, v] = qkv;
  const Tensor peaks = statistics_for(q);
  const Tensor sums = statistics_for(q);
  run(cann::aclnnFlashAttentionScore, contiguous(q), contiguous(k), contiguous(v), /*bias*/ {}, /*dropout*/ {},
      /*padding*/ {}, sparsity.mask, /*prefix*/ {}, scale, /*kept share*/ 1, sparsity.before, sparsity.after, q.size(2),
      "BSND", /*precision*/ 0, sparsity.mode, peaks, sums, unused_like(q), y);
  if (log_sum_exp) {
    const Tensor logs = temporary_like(log_sum_exp);
    run(cann::aclnnLog, sums.select(-1, 0), logs);
    run(cann::aclnnAdd, peaks.select(-1, 0), logs, 1, log_sum_exp);
  }
}

/// The same from the operator that is meant for inference. The 950 does not have this version of it.
bool flash_for_inference(const std::array<Tensor, 3>& qkv, float scale, const Tensor& y, const Tensor& log_sum_exp) {
  if (!is_installed(cann::aclnnFusedInferAttentionScoreV2) || is_950() || y.dtype() == DType::f32 ||
      y.size(3) % 16 != 0)
    return false;
  using One = Argument<cann::In>;
  const Tensor k = contiguous(qkv[1]);
  const Tensor v = contiguous(qkv[2]);
  run(cann::aclnnFusedInferAttentionScoreV2, contiguous(qkv[0]), One(k), One(v), /*bias*/ {}, /*mask*/ {},
      /*lengths*/ {}, {},
      /*quantising*/ {}, {}, {}, {}, {}, {}, {}, /*pages*/ {}, /*padding*/ {}, {}, /*for 8-bit keys*/ {}, {}, {}, {},
      /*prefix*/ {}, {}, {}, y.size(2), scale, INT32_MAX, INT32_MAX, "BSND", /*heads of keys*/ 0, /*sparsity*/ 0,
      /*precision*/ 0, /*page size*/ 0, /*quantising*/ 0, static_cast<bool>(log_sum_exp), /*for 8-bit keys*/ 0, 0, y,
      log_sum_exp ? log_sum_exp.unsqueeze(-1) : f32_temporary({1}, y));
  return true;
}

// The operator's own bias would have to be rounded to q's type.
bool attention(const op::Attention& op, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& bias,
               const Tensor& y, const Tensor& log_sum_exp) {
  if (bias || !fits_flash(q, k.size(1) + op.last_key_copies - 1)) return false;
  const std::array qkv{q, repeat_last(k, 1, op.last_key_copies), repeat_last(v, 1, op.last_key_copies)};
  return succeeds([&] { flash(qkv, op.scale, {}, y, log_sum_exp); }) ||
         flash_for_inference(qkv, op.scale, y, log_sum_exp);
}

/// None where the flash operators cannot serve.
std::optional<Sparsity> sparsity_of(const op::MaskedAttention& op, const Tensor& q, const Tensor& v,
                                    const Tensor& bias) {
  const Band band = Band::of(op.window, q.size(1), v.size(1));
  const bool fits = q.count() > 0 && fits_flash(q, band.keys) && v.size(3) == q.size(3) && band.serves_every_query();
  if (bias || op.dropout > 0 || !fits) return std::nullopt;
  return Sparsity(band, q.device());
}

bool masked_attention(const op::MaskedAttention& op, const Tensor& q, const Tensor& k, const Tensor& v,
                      const Tensor& bias, const Tensor& y, const Tensor& log_sum_exp) {
  const std::optional<Sparsity> sparsity = sparsity_of(op, q, v, bias);
  if (sparsity) flash({q, k, v}, op.scale, *sparsity, y, log_sum_exp);
  return sparsity.has_value();
}

// The operator weighs by exp(score - maximum) / sum, so the log-sum-exp and 1 serve as those.
bool attention_backward(const op::AttentionBackward& op, const Tensor& dy, const Tensor& q, const Tensor& k,
                        const Tensor& v, const Tensor& bias, const Tensor& y, const Tensor& log_sum_exp,
                        const Tensor& dlog_sum_exp, const Tensor& dq, const Tensor& dk, const Tensor& dv,
                        const Tensor& /*dbias*/) {
  if (dlog_sum_exp || y.dtype() != q.dtype()) return false;
  const std::optional<Sparsity> sparsity = sparsity_of(op.forward, q, v, bias);
  if (!sparsity) return false;
  const Tensor peaks = statistics_for(q);
  const Tensor sums = statistics_for(q);
  copy(log_sum_exp.unsqueeze(-1), peaks);
  fill(sums, 1);
  run(cann::aclnnFlashAttentionScoreGrad, contiguous(q), contiguous(k), contiguous(v), contiguous(dy), /*bias*/ {},
      /*dropout*/ {}, /*padding*/ {}, sparsity->mask, peaks, sums, /*softmax*/ {}, contiguous(y), /*prefix*/ {},
      op.forward.scale, /*kept share*/ 1, sparsity->before, sparsity->after, q.size(2), "BSND", /*precision*/ 0,
      sparsity->mode, dq, dk, dv, unused_like(q));
  return true;
}

bool masked_softmax(const op::MaskedSoftmax& op, const Tensor& x, const Tensor& hidden, const Tensor& y) {
  const Band band = Band::of(op.window, x.size(2), x.size(3));
  if (hidden || !band.serves_every_query()) return false;
  const Tensor scores = f32_temporary(x.shape(), x);
  if (band.hides()) {
    run(cann::aclnnAdd, band.marked(-INFINITY, DType::f32, x.device()), x, op.scale, scores);
  } else {
    run(cann::aclnnMuls, cast(x, DType::f32), op.scale, scores);
  }
  run(cann::aclnnSoftmax, scores, -1, y);
  return true;
}

void softmax_backward(const op::SoftmaxBackward& op, const Tensor& dy, const Tensor& y, const Tensor& dx) {
  const Tensor unscaled = op.scale == 1 ? dx : temporary_like(dx);
  run(cann::aclnnSoftmaxBackward, dy, y, -1, unscaled);
  if (op.scale != 1) unary({UnaryFunction::affine, op.scale}, unscaled, dx);
}

}  // namespace

void add_attention_kernels(const OptionalKernels& kernels) {
  kernels.add(attention, cann::aclnnFlashAttentionScore);
  kernels.add(masked_attention, cann::aclnnFlashAttentionScore);
  kernels.add(attention_backward, cann::aclnnFlashAttentionScoreGrad);
  kernels.add(masked_softmax, cann::aclnnSoftmax);
  kernels.add(softmax_backward, cann::aclnnSoftmaxBackward);
}

}  // namespace upslope::ascend
