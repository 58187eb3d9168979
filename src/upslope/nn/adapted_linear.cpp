#include "upslope/nn/adapted_linear.h"

#include "upslope/core/copy.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/linear_training.h"
#include "upslope/ops/tape.h"

namespace upslope::nn {
namespace {

/// The tensors that the tape records, in its order.
enum AdaptedInput : uint8_t { input_x, input_up, input_down, input_merged, input_gate, input_residual };

Tensor scaled_by(float scale, const Tensor& x) { return scale == 1 ? x : scale * x; }

void backward_of_adapted_linear(float scale, BackwardContext& ctx) {
  if (ctx.gradient().count() == 0) return;
  const Tensor dy = before_gate(ctx.gradient(), ctx.input(input_gate));
  const Tensor x = ctx.input(input_x);
  give_parameter_gradients(ctx, dy, scaled_by(scale, linear(x, ctx.input(input_down), {})), input_up);
  give_parameter_gradients(ctx, scaled_by(scale, linear(dy, ctx.input(input_up).transpose(0, 1), {})), x, input_down);
  if (ctx.wants(input_x)) {
    ctx.give(input_x, linear(dy, ctx.input(input_merged).transpose(0, 1), {}, {.residual = ctx.take(input_x)}));
  }
  ctx.give(input_residual, ctx.gradient());
}

}  // namespace

Tensor adapted_linear(const Tensor& x, const Tensor& frozen, const Adapter& adapter, const Tensor& bias,
                      const Epilogue& epilogue) {
  Tape* const tape = Tape::following({adapter.up});
  if (tape != nullptr && !has_fused_backward(epilogue)) {
    return apply_epilogue(adapted_linear(x, frozen, adapter, bias, {}), epilogue);
  }
  const bool keeps_matrix = Tape::following({x}) != nullptr;
  const Tape::Pause pause;
  const Tensor merged = linear(scaled_by(adapter.scale, adapter.up), adapter.down.transpose(0, 1), {},
                               {.residual = cast(frozen, adapter.up.dtype())});
  const Tensor y = linear(x, merged, bias, epilogue);
  if (tape != nullptr) {
    tape->record(
        std::array{x, adapter.up, adapter.down, keeps_matrix ? merged : Tensor(), epilogue.gate, epilogue.residual},
        {&y, 1}, (1U << input_residual) - 1, std::bind_front(backward_of_adapted_linear, adapter.scale));
  }
  return y;
}

}  // namespace upslope::nn
