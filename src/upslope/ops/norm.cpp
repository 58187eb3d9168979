#include "upslope/ops/norm.h"

#include "upslope/core/copy.h"
#include "upslope/core/dispatch.h"
#include "upslope/core/memory_format.h"
#include "upslope/core/training_attributes.h"
#include "upslope/ops/checks.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/reduce.h"
#include "upslope/ops/rotate.h"
#include "upslope/ops/sums.h"
#include "upslope/ops/tape.h"

namespace upslope {
namespace {

Tensor unit_rms(const Tensor& x, float epsilon) {
  const Tensor wide = cast(x, DType::f32);
  return wide * rsqrt(row_mean(wide * wide) + epsilon);
}

Tensor standardised(const Tensor& x, float epsilon) {
  const Tensor wide = cast(x, DType::f32);
  return unit_rms(wide - row_mean(wide), epsilon);
}

}  // namespace

namespace op {

static Specs<3> infer(const NormBackward& op, const Tensor& dy, const Tensor& x, const Tensor& weight,
                      const Tensor& added) {
  require_rank("x", x, 3, "batch, tokens, width");
  require_spec("dy", dy, x.spec(), x);
  require_spec("weight", weight, {x.shape().with(1, 1), DType::f32}, x);
  if (added) require_spec("added", added, x.spec(), x);
  const auto if_wanted = [&](bool is_wanted) { return is_wanted ? std::optional(weight.spec()) : std::nullopt; };
  return {x.spec(), if_wanted(op.wants_weight), if_wanted(op.wants_bias)};
}

static std::array<Tensor, 3> compose(const NormBackward& op, const Tensor& dy, const Tensor& x, const Tensor& weight,
                                     const Tensor& added) {
  const auto centred = [&](const Tensor& rows) { return op.centres ? rows - row_mean(rows) : rows; };
  const Tensor wide_dy = cast(dy, DType::f32);
  const Tensor wide = centred(cast(x, DType::f32));
  const Tensor inverse = rsqrt(row_mean(wide * wide) + op.epsilon);
  const Tensor normed = wide * inverse;
  const Tensor dnormed = wide_dy * weight;
  const Tensor dx = (centred(dnormed) - normed * row_mean(dnormed * normed)) * inverse;
  return {cast(added ? cast(added, DType::f32) + dx : dx, x.dtype()),
          op.wants_weight ? column_sum(wide_dy, normed) : Tensor(), op.wants_bias ? column_sum(dy) : Tensor()};
}

/// Returns dx, dweight and dbias, shaped like x and the weight. A 1-D weight applies to every row.
static std::array<Tensor, 3> norm_gradients(const NormBackward& op, const Tensor& dy, const Tensor& x,
                                            const Tensor& weight, const Tensor& added) {
  const auto samples = [&](const Tensor& all) { return !all || weight.rank() == 3 ? all : as_rows(all).unsqueeze(0); };
  const auto [dx, dweight, dbias] = dispatch(op, samples(dy), samples(x), samples(weight), samples(added));
  const auto as_weight = [&](const Tensor& sums) { return sums ? sums.reshape(weight.shape()) : sums; };
  return {dx.reshape(x.shape()), as_weight(dweight), as_weight(dbias)};
}

/// Runs the backward of a norm whose inputs are x, `weight` up to a constant offset, and optionally a bias.
static void backprop_norm(BackwardContext& ctx, float epsilon, bool centres, const Tensor& weight, size_t inputs) {
  const NormBackward op{epsilon, centres, ctx.wants(1), inputs > 2 && ctx.wants(2)};
  const auto gradients = norm_gradients(op, ctx.gradient(), ctx.input(0), weight, ctx.take(0));
  for (size_t i = 0; i < inputs; ++i) ctx.give(i, gradients[i]);
}

static Spec infer(const LayerNorm& /*op*/, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  require_floating("x", x);
  require_spec("weight", weight, {{x.size(-1)}, DType::f32}, x);
  require_spec("bias", bias, weight.spec(), x);
  return x.spec();
}

static Tensor compose(const LayerNorm& op, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  return cast(standardised(x, op.epsilon) * weight + bias, x.dtype());
}

static void backward(const LayerNorm& op, BackwardContext& ctx) {
  backprop_norm(ctx, op.epsilon, true, ctx.input(1), 3);
}

static Spec infer(const NormModulate& /*op*/, const Tensor& x, const Tensor& scale, const Tensor& shift) {
  require_rank("x", x, 3, "batch, tokens, width");
  require_spec("scale", scale, {x.shape().with(1, 1), DType::f32}, x);
  require_spec("shift", shift, scale.spec(), x);
  return x.spec();
}

static Tensor compose(const NormModulate& op, const Tensor& x, const Tensor& scale, const Tensor& shift) {
  return cast(standardised(x, op.epsilon) * (scale + 1) + shift, x.dtype());
}

static void backward(const NormModulate& op, BackwardContext& ctx) {
  backprop_norm(ctx, op.epsilon, true, ctx.input(1) + 1, 3);
}

static Spec infer(const RmsModulate& op, const Tensor& x, const Tensor& scale, const Tensor& shift) {
  return infer(NormModulate{op.epsilon}, x, scale, shift);
}

static Tensor compose(const RmsModulate& op, const Tensor& x, const Tensor& scale, const Tensor& shift) {
  return cast(unit_rms(x, op.epsilon) * scale + shift, x.dtype());
}

static void backward(const RmsModulate& op, BackwardContext& ctx) {
  backprop_norm(ctx, op.epsilon, false, ctx.input(1), 3);
}

static Spec infer(const RmsNorm& /*op*/, const Tensor& x, const Tensor& weight) {
  require_floating("x", x);
  require_spec("weight", weight, {{x.size(-1)}, DType::f32}, x);
  return x.spec();
}

static Tensor compose(const RmsNorm& op, const Tensor& x, const Tensor& weight) {
  return cast(activate(unit_rms(x, op.epsilon) * weight, op.activation), x.dtype());
}

// Under autograd, rms_norm() has already split off the activation.
static void backward(const RmsNorm& op, BackwardContext& ctx) {
  backprop_norm(ctx, op.epsilon, false, ctx.input(1), 2);
}

static Spec infer(const RmsNormAdd& op, const Tensor& x, const Tensor& weight, const Tensor& residual) {
  require_spec("residual", residual, infer(RmsNorm{op.epsilon, Activation::none}, x, weight), x);
  return x.spec();
}

static Tensor compose(const RmsNormAdd& op, const Tensor& x, const Tensor& weight, const Tensor& residual) {
  return residual + rms_norm(x, weight, op.epsilon);
}

static uint32_t saved(Saves<RmsNormAdd> /*op*/) { return 0b11; }

static void backward(const RmsNormAdd& op, BackwardContext& ctx) {
  backprop_norm(ctx, op.epsilon, false, ctx.input(1), 2);
  ctx.give(2, ctx.gradient());
}

static Specs<2> infer(const RmsNormAddNorm& op, const Tensor& x, const Tensor& weight, const Tensor& residual,
                      const Tensor& next_weight) {
  const Spec y = infer(RmsNormAdd{op.epsilon}, x, weight, residual);
  require_spec("next_weight", next_weight, weight.spec(), x);
  return {y, y};
}

static std::array<Tensor, 2> compose(const RmsNormAddNorm& op, const Tensor& x, const Tensor& weight,
                                     const Tensor& residual, const Tensor& next_weight) {
  const Tensor y = rms_norm_add(x, weight, residual, op.epsilon);
  return {y, rms_norm(y, next_weight, op.next_epsilon)};
}

/// Runs the backward of the RMSNorm of a sum that is an output too, and returns the sum's whole gradient. The other
/// output is the norm's, and `weight` is the index of its weight among the inputs.
static Tensor backprop_norm_of_sum(BackwardContext& ctx, float epsilon, size_t sum, size_t weight) {
  const Tensor dnormed = ctx.gradient(1 - sum);
  if (!dnormed) return ctx.gradient(sum);
  const auto gradients = norm_gradients({epsilon, false, ctx.wants(weight), false}, dnormed, ctx.output(sum),
                                        ctx.input(weight), ctx.gradient(sum));
  ctx.give(weight, gradients[1]);
  return gradients[0];
}

static uint32_t saved(Saves<RmsNormAddNorm> /*op*/) { return 0b1'1011; }

static void backward(const RmsNormAddNorm& op, BackwardContext& ctx) {
  const Tensor dsum = backprop_norm_of_sum(ctx, op.next_epsilon, /*sum=*/0, /*weight=*/3);
  const auto gradients =
      norm_gradients({op.epsilon, false, ctx.wants(1), false}, dsum, ctx.input(0), ctx.input(1), ctx.take(0));
  ctx.give(0, gradients[0]);
  ctx.give(1, gradients[1]);
  ctx.give(2, dsum);
}

static Specs<2> infer(const AddRmsNorm& op, const Tensor& x, const Tensor& residual, const Tensor& weight) {
  require_spec("residual", residual, infer(RmsNorm{op.epsilon, Activation::none}, x, weight), x);
  return {x.spec(), x.spec()};
}

static std::array<Tensor, 2> compose(const AddRmsNorm& op, const Tensor& x, const Tensor& residual,
                                     const Tensor& weight) {
  const Tensor sum = x + residual;
  return {rms_norm(sum, weight, op.epsilon), sum};
}

static uint32_t saved(Saves<AddRmsNorm> /*op*/) { return 0b10100; }

static void backward(const AddRmsNorm& op, BackwardContext& ctx) {
  const Tensor dsum = backprop_norm_of_sum(ctx, op.epsilon, /*sum=*/1, /*weight=*/2);
  ctx.give(0, dsum);
  ctx.give(1, dsum);
}

static Spec infer(const GroupNorm& op, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  require_rank("x", x, 3, "batch, pixels, channels");
  require(op.groups > 0 && x.size(2) % op.groups == 0, "the channels of x {} are not {} groups", x.shape(), op.groups);
  require_spec("weight", weight, {{x.size(2)}, DType::f32}, x);
  require_spec("bias", bias, weight.spec(), x);
  return x.spec();
}

static Tensor compose(const GroupNorm& op, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const Tensor by_group = x.unflatten(2, {op.groups, -1}).transpose(1, 2);
  const Tensor normed = standardised(cast(by_group, DType::f32).flatten(2, 3), op.epsilon);
  const Tensor by_pixel = normed.reshape(by_group.shape()).transpose(1, 2).flatten(2, 3);
  return cast(activate(by_pixel * weight + bias, op.activation), x.dtype());
}

static Specs<2> infer(const QkNormRotate& /*op*/, const Tensor& q, const Tensor& k, const Tensor& q_weight,
                      const Tensor& k_weight, const Tensor& rotation) {
  require_rank("q", q, 4, "batch, tokens, heads, dim");
  require(q.size(3) % 2 == 0, "q is {}, but its last axis must be even", q.shape());
  require_spec("k", k, q.spec(), q);
  const bool is_by_head = q_weight.shape() == Shape{q.size(3)};
  require_spec("q_weight", q_weight, {{(is_by_head ? 1 : q.size(2)) * q.size(3)}, DType::f32}, q);
  require_spec("k_weight", k_weight, q_weight.spec(), q);
  if (rotation.rank() == 4 && q.device().traits().spreads_rotation) {
    require_spec("rotation", rotation, {{q.size(1), q.size(3) / 2, 2, 2}, q.dtype()}, q);
  } else if (rotation) {
    require_spec("rotation", rotation, {{q.size(1), q.size(3) / 2, 2}, DType::f32}, q);
  }
  return {q.spec(), q.spec()};
}

static Tensor unspread(const Tensor& rotation) {
  return rotation.rank() == 4 ? cast(rotation.select(3, 0), DType::f32) : rotation;
}

static std::array<Tensor, 2> compose(const QkNormRotate& op, const Tensor& q, const Tensor& k, const Tensor& q_weight,
                                     const Tensor& k_weight, const Tensor& rotation) {
  const auto norm_rotate = [&](const Tensor& x, const Tensor& weight) {
    const Tensor spans = weight.size(0) == x.size(3) ? x : x.flatten(2, 3);
    const Tensor normed = (unit_rms(spans, op.epsilon) * weight).reshape(x.shape());
    if (!rotation) return cast(normed, x.dtype());
    const auto [cosine, sine] = unspread(rotation).unsqueeze(1).chunk<2>(-1);
    const auto [a, b] = normed.unflatten(3, {-1, 2}).chunk<2>(-1);
    const Tensor turned = concatenate(std::array{a * cosine - b * sine, a * sine + b * cosine}, -1);
    return cast(turned.flatten(3, 4), x.dtype());
  };
  return {norm_rotate(q, q_weight), norm_rotate(k, k_weight)};
}

static Tensor rotated_back(const Tensor& dy, const Tensor& rotation) {
  return rotation ? rotate(dy, rotation.select(2, 0), rotation.select(2, 1), {true, true}) : dy;
}

static Spec infer(const NormRotateBackward& /*op*/, const Tensor& dy, const Tensor& x, const Tensor& weight,
                  const Tensor& rotation) {
  require_rank("x", x, 4, "batch, tokens, heads, dim");
  require_spec("dy", dy, x.spec(), x);
  require_spec("weight", weight, {{x.size(3)}, DType::f32}, x);
  require_spec("rotation", rotation, {{x.size(1), x.size(3) / 2, 2}, DType::f32}, x);
  return x.spec();
}

static Tensor compose(const NormRotateBackward& op, const Tensor& dy, const Tensor& x, const Tensor& weight,
                      const Tensor& rotation) {
  return norm_gradients({op.epsilon, false, false, false}, rotated_back(dy, rotation), x, weight, {})[0];
}

static void backward(const QkNormRotate& op, BackwardContext& ctx) {
  for (const size_t side : {0, 1}) {
    Tensor dy = ctx.gradient(side);
    if (!dy || !(ctx.wants(side) || ctx.wants(side + 2))) continue;
    const Tensor turns = unspread(ctx.input(4));
    const Tensor weight = ctx.input(side + 2);
    if (turns && weight.size(0) == dy.size(3) && !ctx.wants(side + 2)) {
      ctx.give(side,
               dispatch_into(ctx.place(side), NormRotateBackward{op.epsilon}, dy, ctx.input(side), weight, turns));
      continue;
    }
    dy = rotated_back(dy, turns);
    const auto spans = [&](const Tensor& x) { return weight.size(0) == x.size(3) ? x : x.flatten(2, 3); };
    const auto gradients =
        norm_gradients({op.epsilon, false, ctx.wants(side + 2), false}, spans(dy), spans(ctx.input(side)), weight, {});
    ctx.give(side, gradients[0].reshape(dy.shape()));
    ctx.give(side + 2, gradients[1]);
  }
}

}  // namespace op

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, float epsilon) {
  return dispatch(op::LayerNorm{epsilon}, x, weight, bias);
}

Tensor norm_modulate(const Tensor& x, const Tensor& scale, const Tensor& shift, float epsilon) {
  return dispatch(op::NormModulate{epsilon}, x, scale, shift);
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, float epsilon, const RmsNormOptions& options) {
  if (options.activation != Activation::none && Tape::following({x, weight}) != nullptr) {
    const Tensor y = activate(rms_norm(x, weight, epsilon), options.activation);
    if (options.into) copy(y, options.into);
    return options.into ? options.into : y;
  }
  return dispatch_into(options.into, op::RmsNorm{epsilon, options.activation}, x, weight);
}

std::array<Tensor, 2> add_rms_norm(const Tensor& x, const Tensor& residual, const Tensor& weight, float epsilon) {
  return dispatch(op::AddRmsNorm{epsilon}, x, residual, weight);
}

Tensor rms_norm_add(const Tensor& x, const Tensor& weight, const Tensor& residual, float epsilon, const Tensor& into,
                    bool ends_block) {
  const op::RmsNormAdd op{epsilon};
  if (!ends_block || !Tape::is_recomputing()) return dispatch_into(into, op, x, weight, residual);
  Tensor y = into ? into : Tensor(x.spec(), x.device());
  Tape::record_without_running(op, y, x, weight, residual);
  return y;
}

std::array<Tensor, 2> rms_norm_add_norm(const Tensor& x, const Tensor& weight, const Tensor& residual, float epsilon,
                                        const Tensor& next_weight, float next_epsilon) {
  return dispatch(op::RmsNormAddNorm{epsilon, next_epsilon}, x, weight, residual, next_weight);
}

Tensor rms_modulate(const Tensor& x, const Tensor& scale, const Tensor& shift, float epsilon) {
  return dispatch(op::RmsModulate{epsilon}, x, scale, shift);
}

Tensor group_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, int64_t groups, float epsilon,
                  Activation activation) {
  const Tensor pixels = x.unsqueeze(1).flatten(1, -2);
  const Tensor y = x.device().traits().copies_views ? empty_channels_first(pixels.spec(), x.device()) : Tensor();
  return dispatch_into(y, op::GroupNorm{groups, epsilon, activation}, pixels, weight, bias).reshape(x.shape());
}

Tensor prepared_rotation(const Tensor& rotation, DType dtype) {
  if (!rotation.device().traits().spreads_rotation) return rotation;
  const Tensor tables({{2, rotation.size(0), rotation.size(1), 2}, dtype}, rotation.device());
  copy(rotation.permute({2, 0, 1}).unsqueeze(-1), tables);
  return tables.permute({1, 2, 0, 3});
}

std::array<Tensor, 2> qk_norm_rotate(const Tensor& q, const Tensor& k, const Tensor& q_weight, const Tensor& k_weight,
                                     const Tensor& rotation, float epsilon, const std::array<Tensor, 2>& into) {
  return dispatch_into(into, op::QkNormRotate{epsilon}, q, k, q_weight, k_weight, rotation);
}

}  // namespace upslope
