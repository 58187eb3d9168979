// Chooses a GEMM's kernel and its schedule, and launches it.

#include <random>
#include <vector>

#include "cuda/column_sums.cuh"
#include "cuda/hopper/gemm.h"
#include "cuda/hopper/gemm_kernel.cuh"
#include "cuda/hopper/launch.h"
#include "cuda/runtime.h"

namespace upslope::cuda::hopper {
namespace {

using namespace gemm;
using op::Curve;

using Kernel = void (*)(Problem);

bool is_transposed(const Tensor& x) { return x.stride(-1) != 1; }
Tensor as_stored(const Tensor& x) { return is_transposed(x) ? x.transpose(-1, -2) : x; }

template <DType Type>
Kernel forward_kernel(const Gemm& gemm) {
  using F = Form<Type>;
  if (gemm.fusion == Fusion::plain) return gemm_kernel<F, Plain>;
  if (gemm.fusion == Fusion::rotary) return gemm_kernel<F, Rotary>;
  if (gemm.fusion == Fusion::glu && gemm.curve == Curve::silu) return gemm_kernel<F, Glu<Curve::silu>>;
  if constexpr (Type == DType::bf16) {
    if (gemm.fusion == Fusion::glu) return gemm_kernel<F, Glu<Curve::gelu_tanh>>;
    if (gemm.fusion == Fusion::swiglu_gradient) return gemm_kernel<F, SwiGluGradient>;
  } else if constexpr (Type == DType::fp8) {
    if (gemm.fusion == Fusion::to_fp8) return gemm_kernel<F, ToFp8>;
  }
  return nullptr;
}

Kernel backward_kernel(const Gemm& gemm) {
  using OfInput = Form<DType::bf16, false, true>;
  using OfWeight = Form<DType::bf16, true, true>;
  if (gemm.fusion == Fusion::plain)
    return is_transposed(gemm.x) ? gemm_kernel<OfWeight, Plain> : gemm_kernel<OfInput, Plain>;
  if (gemm.fusion != Fusion::activation_gradient || is_transposed(gemm.x)) return nullptr;
  if (gemm.curve == Curve::silu)
    return gemm.others[1] ? gemm_kernel<OfInput, ActivationGradient<Curve::silu, true>> : nullptr;
  return gemm.others[1] ? gemm_kernel<OfInput, ActivationGradient<Curve::gelu_tanh, true>>
                        : gemm_kernel<OfInput, ActivationGradient<Curve::gelu_tanh, false>>;
}

/// Returns null if there is none.
Kernel kernel_for(const Gemm& gemm) {
  const DType type = gemm.x.dtype();
  const bool takes_silu = gemm.fusion == Fusion::glu || gemm.fusion == Fusion::activation_gradient;
  if (gemm.curve && gemm.curve != Curve::gelu_tanh && (gemm.curve != Curve::silu || !takes_silu)) return nullptr;
  if (gemm.fusion == Fusion::plain && gemm.curve && gemm.others[0]) return nullptr;
  if (gemm.fusion == Fusion::rotary && gemm.norm_weights[0].size(0) != head_dim) return nullptr;
  if (gemm.x_sums && !is_transposed(gemm.x)) return nullptr;
  if (is_transposed(gemm.weight)) return type == DType::bf16 ? backward_kernel(gemm) : nullptr;
  if (is_transposed(gemm.x) || (gemm.up && is_transposed(gemm.up))) return nullptr;
  if (type == DType::i8) return forward_kernel<DType::i8>(gemm);
  if (type == DType::fp8) return forward_kernel<DType::fp8>(gemm);
  return type == DType::bf16 ? forward_kernel<DType::bf16>(gemm) : nullptr;
}

int64_t sample_tiles(const Gemm& gemm) { return round_up(divide_up(gemm.x.size(1), block_tokens), pair_blocks); }

int steps_of(const Gemm& gemm) {
  return static_cast<int>(divide_up(gemm.x.size(2) * size_of(gemm.x.dtype()), row_bytes));
}

TileOrder order_of(const Gemm& gemm) {
  const int64_t samples = gemm.x.size(0);
  return TileOrder::of(samples == 1 ? divide_up(gemm.x.size(1), block_tokens) : samples * sample_tiles(gemm),
                       divide_up(gemm.y.size(2), gemm.up ? half_width : tile_width), /*allows_tail=*/true);
}

TileOrder best_order_of(const Gemm& gemm) {
  const TileOrder order = order_of(gemm);
  constexpr int64_t least_steps = 192;  // Squares need a second launch, which starts a few microseconds late.
  const int64_t waves = order.jobs() / (multiprocessor_count() / pair_blocks);
  return waves * steps_of(gemm) >= least_steps ? order.in_squares() : order;
}

SplitK split_of(std::span<const Gemm> gemms, int pairs) {
  int jobs = 0;
  for (const Gemm& gemm : gemms) jobs += order_of(gemm).jobs();
  return SplitK::of(jobs, std::min(steps_of(gemms.front()), steps_of(gemms.back())), pairs);
}

Factors factors_of(const Gemm& gemm) {
  const auto boxes_of = [&](const Tensor& x) {
    return make_tensor_map(as_stored(x).unsqueeze(0),
                           {1, 1, box_rows, static_cast<int64_t>(row_bytes / size_of(x.dtype()))});
  };
  const CUtensorMap weight = boxes_of(gemm.weight.unsqueeze(0));
  return {.x = boxes_of(gemm.x),
          .weights = {weight, gemm.up ? boxes_of(gemm.up.unsqueeze(0)) : weight},
          .steps = steps_of(gemm),
          .sample_tiles = static_cast<int>(sample_tiles(gemm)),
          .is_gated = static_cast<bool>(gemm.up),
          .order = best_order_of(gemm)};
}

/// Puts the small tensors in the layouts that the kernel reads. `kept` must outlive the launch.
Layer layer_of(const Gemm& gemm, const Tensor& partial_sums, std::vector<Tensor>& kept) {
  const auto table = [&](const Tensor& x) { return kept.emplace_back(packed(x, DType::f32)).data<float>(); };
  return {.factors = factors_of(gemm),
          .x_scales = table(gemm.x_scales),
          .weight_scales = table(gemm.weight_scales),
          .bias = Elements(kept.emplace_back(gemm.bias ? packed(gemm.bias, gemm.bias.dtype()) : gemm.bias)),
          .gates = table(gemm.gate),
          .others = {StridedRows<const Bf16>(gemm.others[0]), StridedRows<const Bf16>(gemm.others[1])},
          .norm_weights = {table(gemm.norm_weights[0]), table(gemm.norm_weights[1])},
          .rotation = table(gemm.rotation),
          .y_scales = table(gemm.y_scales),
          .y = StridedRows<Bf16>(gemm.y),
          .extras = {StridedRows<Bf16>(gemm.extras[0]), StridedRows<Bf16>(gemm.extras[1])},
          .x_sums = partial_sums.data<float>(),
          .epsilon = gemm.epsilon,
          .has_gelu = gemm.curve == Curve::gelu_tanh,
          .tokens = static_cast<int>(gemm.x.size(1)),
          .outputs = static_cast<int>(gemm.y.size(2))};
}

}  // namespace

bool can_run(const Gemm& gemm) {
  const auto is_factor = [&](const Tensor& x) {
    if (!x) return true;
    const Tensor rows = as_stored(x);
    return x.dtype() == gemm.x.dtype() && x.count() > 0 && std::max(x.size(-1), x.size(-2)) < INT32_MAX / 2 &&
           has_aligned_rows(rows) && rows.stride(-2) >= rows.size(-1) && (x.size(0) == 1 || x.stride(0) > 0);
  };
  const auto is_like_y = [](const Tensor& x, DType type) {
    return !x || (x.dtype() == type && has_aligned_rows(x) && x.stride(1) < INT32_MAX);
  };
  const auto is_bf16 = [&](const Tensor& x) { return is_like_y(x, DType::bf16); };
  const DType result_type = gemm.fusion == Fusion::to_fp8 ? DType::fp8 : DType::bf16;
  return gemm.x.rank() == 3 && gemm.weight.rank() == 2 && is_factor(gemm.x) && is_factor(gemm.weight) &&
         is_factor(gemm.up) && is_like_y(gemm.y, result_type) && gemm.y.size(2) % vec8_size == 0 &&
         std::ranges::all_of(gemm.others, is_bf16) && std::ranges::all_of(gemm.extras, is_bf16) &&
         kernel_for(gemm) != nullptr;
}

bool have_one_kernel(const Gemm& first, const Gemm& second) {
  return kernel_for(first) == kernel_for(second) && !first.x_sums && !second.x_sums;
}

double wave_efficiency(std::span<const Gemm> gemms) {
  int64_t products = 0;
  for (const Gemm& gemm : gemms) products += gemm.y.count() * (gemm.up ? 2 : 1);
  const auto pairs = static_cast<int>(multiprocessor_count() / pair_blocks);
  const double waves = split_of(gemms, pairs).waves(steps_of(gemms[0]), pairs);
  return static_cast<double>(products) / (waves * pairs * pair_blocks * block_tokens * tile_width);
}

void launch(std::span<const Gemm> gemms) {
  const Gemm& first = gemms[0];
  Device& device = first.y.device();
  const Shape parts{1, order_of(first).across * warpgroup_warps, sample_tiles(first) * block_tokens};
  const Tensor x_parts = first.x_sums ? Tensor({parts, DType::f32}, device) : Tensor();
  const auto* const kernel = reinterpret_cast<const void*>(kernel_for(first));
  const auto grid_of = [](int blocks, int clusters) {
    return Grid{threads_for(2), blocks, Tiles::shared_bytes_for(1) + staging_bytes, clusters};
  };
  const int resident = resident_clusters(kernel, grid_of(pair_blocks, 0));
  const SplitK split = split_of(gemms, resident);
  const int pairs = std::min(resident, split.whole_jobs + split.split_jobs + split.helpers);
  const Tensor slots = split.slots() > 0 ? workspace(split.slots() * Partials::slot_bytes, device) : Tensor();
  thread_local std::mt19937_64 tickets(std::random_device{}());

  std::vector<Tensor> kept;
  const Layer layer = layer_of(first, x_parts, kept);
  // With an odd number of pairs, too few might be alone to take the squares that a wave's ends cut.
  const int square_jobs = resident % 2 == 0 ? layer.factors.order.square_jobs() / resident * resident : 0;
  const int squares = square_jobs > 0 ? resident_clusters(kernel, grid_of(square_blocks, 0)) : 0;
  Problem problem{{layer, gemms.size() > 1 ? layer_of(gemms[1], {}, kept) : layer},
                  {pairs, 0, squares > 0 ? square_jobs : 0},
                  split,
                  {static_cast<uint4*>(slots.data()), tickets()}};
  if (squares > 0) launch_persistent(kernel, grid_of(square_blocks, squares), &problem, first.y);
  problem.pairs.first = squares * square_pairs;
  if (const int lone = pairs - problem.pairs.first; lone > 0)
    launch_persistent(kernel, grid_of(pair_blocks, lone), &problem, first.y);
  if (first.x_sums) sum_parts(x_parts.narrow(2, 0, first.x.size(1)), first.x_sums);
}

}  // namespace upslope::cuda::hopper
