// Which ops are GEMMs with an epilogue, and when our kernel runs one faster than cuBLASLt.

#include <algorithm>

#include "cuda/hopper/gemm.h"
#include "cuda/kernels.h"
#include "upslope/core/lossy_attributes.h"
#include "upslope/core/product_attributes.h"

namespace upslope::cuda::hopper {
namespace {

/// Every op that can be 8-bit starts with these four inputs.
Gemm with_factors(std::span<const Tensor> in, Fusion fusion) {
  return {.fusion = fusion, .x = in[0], .weight = in[2], .x_scales = in[1], .weight_scales = in[3]};
}

std::optional<Gemm> activated(Gemm gemm, Activation activation) {
  if (activation == Activation::gelu_tanh) gemm.curve = op::Curve::gelu_tanh;
  return gemm.curve || activation == Activation::none ? std::optional(gemm) : std::nullopt;
}

std::optional<Gemm> of_inference(const Call& call) {
  const std::span<const Tensor> in = call.inputs;
  if (const auto* op = call.as<op::Linear>())
    return activated({.x = in[0], .weight = in[1], .bias = in[2], .gate = in[3], .others = {in[4]}}, op->activation);
  if (const auto* op = call.as<op::QuantizedLinear>()) {
    Gemm gemm = with_factors(in, in[7] ? Fusion::to_fp8 : Fusion::plain);
    gemm.bias = in[4];
    gemm.gate = in[5];
    gemm.others = {in[6]};
    gemm.y_scales = in[7];
    return activated(gemm, op->activation);
  }
  if (call.name == op::LinearSwiGlu::name) {
    Gemm gemm = with_factors(in, Fusion::glu);
    gemm.curve = op::Curve::silu;
    const auto [gate, up] = in[2].chunk<2>(0);
    gemm.weight = gate;
    gemm.up = up;
    return gemm;
  }
  if (const auto* op = call.as<op::LinearQkv>()) {
    Gemm gemm = with_factors(in, Fusion::rotary);
    gemm.epsilon = op->epsilon;
    gemm.bias = in[4];
    gemm.norm_weights = {in[5], in[6]};
    gemm.rotation = in[7];
    return gemm;
  }
  return std::nullopt;
}

std::optional<Gemm> of_training(const Call& call) {
  const std::span<const Tensor> in = call.inputs;
  const std::span<const Tensor> out = call.outputs;
  if (call.name == op::Matmul::name && in[0].size(0) == 1)
    return Gemm{.x = in[0], .weight = in[1].select(0, 0).transpose(0, 1)};
  if (call.name == op::LinearGelu::name)
    return Gemm{.curve = op::Curve::gelu_tanh, .x = in[0], .weight = in[1], .bias = in[2], .extras = {out[1]}};
  if (call.name == op::LinearGradients::name && out[1].is_contiguous())
    return Gemm{.x = in[0].transpose(0, 1), .weight = in[1].transpose(0, 1), .x_sums = out[1]};
  if (const auto* op = call.as<op::LinearGlu>()) {
    return Gemm{.fusion = Fusion::glu,
                .curve = op->curve,
                .x = in[0],
                .weight = in[1],
                .up = in[2],
                .extras = {out[1], out[2]}};
  }
  if (call.name == op::LinearSwiGluBackward::name) {
    return Gemm{.fusion = Fusion::swiglu_gradient,
                .x = in[1],
                .weight = in[2],
                .up = in[3],
                .others = {in[0]},
                .extras = {out[1]}};
  }
  if (const auto* op = call.as<op::ActivatedLinearBackward>()) {
    return Gemm{.fusion = Fusion::activation_gradient,
                .curve = op->curve,
                .x = in[0],
                .weight = in[1].transpose(0, 1),
                .others = {in[2], in[3]},
                .extras = {out[1], out[2]}};
  }
  return std::nullopt;
}

/// Gives the rows a batch axis. Where nothing tells samples apart, they become one, which leaves fewer partial tiles.
void join_samples(Gemm& gemm) {
  const std::array all{
      &gemm.x, &gemm.y, &gemm.others.front(), &gemm.others.back(), &gemm.extras.front(), &gemm.extras.back()};
  const auto is_flat = [](const Tensor* x) { return !*x || x->rank() == 2 || x->is_contiguous(); };
  if (gemm.gate || gemm.rotation || !std::ranges::all_of(all, is_flat)) return;
  for (Tensor* x : all) {
    if (*x) *x = (x->rank() == 2 ? *x : x->reshape({x->count() / x->size(-1), x->size(-1)})).unsqueeze(0);
  }
}

/// Returns nothing if the kernel cannot compute the call.
std::optional<Gemm> gemm_of(const Call& call) {
  std::optional<Gemm> gemm = of_inference(call);
  if (!gemm) gemm = of_training(call);
  if (!gemm || call.outputs[0].count() == 0 || gemm->x.count() == 0) return std::nullopt;
  gemm->y = call.outputs[0];
  join_samples(*gemm);
  return can_run(*gemm) ? gemm : std::nullopt;
}

/// cuBLASLt has tiles of many sizes, and split-K. The more that our fusion saves, the less of the card it must fill.
bool beats_cublas(std::span<const Gemm> gemms) {
  const Gemm& gemm = gemms[0];
  const auto [tokens, depth] = std::pair(gemm.x.size(1), gemm.x.size(2));
  // In 8 bits cuBLASLt always needs a second pass. But a short text's long sums would keep only a few SMs busy.
  if (gemm.x.dtype() != DType::bf16)
    return gemms.size() > 1 || tokens > 128 || depth <= std::max<int64_t>(2 * gemm.y.size(2), 4096);
  const bool saves_a_pass = gemm.fusion != Fusion::plain || gemm.extras[0] || gemm.x_sums;
  const bool saves_a_launch = gemm.gate || gemms.size() > 1;
  constexpr int64_t short_depth = 512;
  if (depth <= short_depth) return saves_a_pass || saves_a_launch;
  const double efficiency = wave_efficiency(gemms);
  if (saves_a_pass || saves_a_launch) return efficiency >= (saves_a_pass ? 0.7 : 0.88);
  return gemm.curve || gemm.others[0] ? efficiency >= 0.92 : efficiency >= 0.96 && depth >= 2048;
}

bool launch_if_faster(std::span<const Gemm> gemms) {
  if (!beats_cublas(gemms)) return false;
  launch(gemms);
  return true;
}

}  // namespace

bool run_linear(const Call& call) {
  const std::optional<Gemm> gemm = gemm_of(call);
  return gemm && launch_if_faster({&*gemm, 1});
}

bool run_linears(const Call& one, const Call& other) {
  const std::optional<Gemm> first = gemm_of(one);
  const std::optional<Gemm> second = gemm_of(other);
  if (!first || !second || !have_one_kernel(*first, *second)) return false;
  return launch_if_faster(first->y.count() < second->y.count() ? std::array{*second, *first}
                                                               : std::array{*first, *second});
}

}  // namespace upslope::cuda::hopper
