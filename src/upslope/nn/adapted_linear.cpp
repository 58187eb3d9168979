#include "upslope/nn/adapted_linear.h"

#include "upslope/core/copy.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/linear_training.h"
#include "upslope/ops/tape.h"
#include "upslope/parallel/range.h"

namespace upslope::nn {
namespace {

/// The tensors that the tape records, in its order. Each adapter's up and down come last.
enum AdaptedInput : uint8_t { input_x, input_merged, input_gate, input_residual, input_factors };

size_t up_of(size_t adapter) { return input_factors + (2 * adapter); }
size_t down_of(size_t adapter) { return up_of(adapter) + 1; }

Tensor scaled_by(float scale, const Tensor& x) { return scale == 1 ? x : scale * x; }

// The adapters' downs are stacked, so that x is read twice however many there are.
void give_factor_gradients(const std::vector<float>& scales, BackwardContext& ctx, const Tensor& dy) {
  const Tensor x = ctx.input(input_x);
  std::vector<Tensor> downs;
  std::vector<Range> ranks;
  for (size_t i = 0; i < scales.size(); ++i) {
    downs.push_back(ctx.input(down_of(i)));
    ranks.push_back({i == 0 ? 0 : ranks.back().end(), downs.back().size(0)});
  }
  const Tensor low = linear(x, downs.size() == 1 ? downs[0] : concatenate(downs, 0), {});
  const Tensor dlow(low.spec(), low.device());
  for (size_t i = 0; i < scales.size(); ++i) {
    const Tensor up = ctx.input(up_of(i));
    const Tensor own = dy.narrow(-1, static_cast<int64_t>(i) * up.size(0), up.size(0));
    give_parameter_gradients(ctx, own, scaled_by(scales[i], ranks[i].of(low, -1)), up_of(i));
    linear(own, scaled_by(scales[i], up).transpose(0, 1), {}, {.into = ranks[i].of(dlow, -1)});
  }
  if (scales.size() == 1) {
    give_parameter_gradients(ctx, dlow, x, down_of(0));
    return;
  }
  const Tensor ddowns = matmul(as_rows(dlow).transpose(0, 1).unsqueeze(0), as_rows(x).unsqueeze(0), DType::f32);
  for (size_t i = 0; i < scales.size(); ++i) ctx.give(down_of(i), ranks[i].of(ddowns.select(0, 0), 0));
}

void backward_of_adapted_linear(const std::vector<float>& scales, BackwardContext& ctx) {
  if (ctx.gradient().count() == 0) return;
  const Tensor dy = before_gate(ctx.gradient(), ctx.input(input_gate));
  give_factor_gradients(scales, ctx, dy);
  if (ctx.wants(input_x)) {
    ctx.give(input_x, linear(dy, ctx.input(input_merged).transpose(0, 1), {}, {.residual = ctx.take(input_x)}));
  }
  ctx.give(input_residual, ctx.gradient());
}

}  // namespace

Tensor merged_weight(const Tensor& frozen, std::span<const Adapter> adapters) {
  Tensor merged({frozen.shape(), adapters[0].up.dtype()}, frozen.device());
  int64_t first = 0;
  for (const auto& [up, down, scale] : adapters) {
    const Range rows{first, up.size(0)};
    linear(scaled_by(scale, up), down.transpose(0, 1), {},
           {.residual = cast(rows.of(frozen, 0), up.dtype()), .into = rows.of(merged, 0)});
    first = rows.end();
  }
  return merged;
}

Tensor adapted_linear(const Tensor& x, const Tensor& frozen, std::span<const Adapter> adapters, const Tensor& bias,
                      const Epilogue& epilogue) {
  Tape* const tape = Tape::following({adapters[0].up});
  if (tape != nullptr && !has_fused_backward(epilogue)) {
    return apply_epilogue(adapted_linear(x, frozen, adapters, bias, {}), epilogue);
  }
  const bool keeps_matrix = Tape::following({x}) != nullptr;
  const Tape::Pause pause;
  const Tensor merged = merged_weight(frozen, adapters);
  const Tensor y = linear(x, merged, bias, epilogue);
  if (tape == nullptr) return y;
  std::vector<Tensor> inputs{x, keeps_matrix ? merged : Tensor(), epilogue.gate, epilogue.residual};
  std::vector<float> scales;
  for (const auto& [up, down, scale] : adapters) {
    inputs.insert(inputs.end(), {up, down});
    scales.push_back(scale);
  }
  const uint32_t saved = ((1U << inputs.size()) - 1) & ~(1U << input_residual);
  tape->record(inputs, {&y, 1}, saved, std::bind_front(backward_of_adapted_linear, scales));
  return y;
}

}  // namespace upslope::nn
