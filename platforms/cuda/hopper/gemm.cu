#include <random>
#include <vector>

#include "cuda/column_sums.cuh"
#include "cuda/hopper/gemm.h"
#include "cuda/hopper/gemm_staging.cuh"
#include "cuda/hopper/launch.h"
#include "cuda/hopper/split_k.cuh"
#include "cuda/runtime.h"

namespace upslope::cuda::hopper {
namespace {

using namespace gemm;
using op::Curve;

constexpr int sum_vectors = sizeof(Sums) / sizeof(uint4);
/// A helper hands over its sums, and then those of x.
using Partials = PartialSums<sum_vectors + (sizeof(Vec8) / sizeof(uint4)), cluster_blocks>;

struct Problem {
  Layer layers[2];
  SplitK split;
  Partials partials;
};

/// Calls body(layer, index of the job within that layer, segment) for all of this cluster's work.
template <class Body>
__device__ void for_each_own_segment(const Problem& problem, Body body) {
  const int of_first = problem.layers[0].factors.order.jobs();
  const auto layer_of = [&](int job) -> const Layer& { return problem.layers[job < of_first ? 0 : 1]; };
  problem.split.for_each_segment<cluster_blocks>(
      [&](int job) { return layer_of(job).factors.steps; },
      [&](const Segment& segment) {
        body(layer_of(segment.job), segment.job < of_first ? segment.job : segment.job - of_first, segment);
      });
}

/// Sums a transposed x over the depth. Tiles in the same rows read the same x, so they split its steps between them.
class SumsOfX {
 public:
  Vec8 totals{};

  __device__ void begin(const Layer& layer, const Job& job, int first_step) {
    const Factors& factors = layer.factors;
    if (layer.x_sums == nullptr || job.across == factors.order.across) return;
    first_ = (job.across * factors.steps / factors.order.across) - first_step;
    end_ = ((job.across + 1) * factors.steps / factors.order.across) - first_step;
    const int64_t part = (job.across * warpgroup_warps) + (warp_in_block() % warpgroup_warps);
    place_ = layer.x_sums + (part * factors.sample_tiles * block_tokens) + job.token +
             (warp_in_block() / warpgroup_warps * box_rows) + (lane() % 8 * vec8_size);
  }

  __device__ void add(int step, uint32_t box) {
    if (step < first_ || step >= end_) return;
    // Eight threads take each row of a box, whose vectors are swizzled.
    const uint32_t thread = threadIdx.x % warpgroup_threads;
    const uint32_t own = (thread / 8 * row_bytes) + (((thread % 8) ^ (thread / 8 % 8)) * sizeof(uint4));
#pragma unroll
    for (uint32_t at = 0; at < box_bytes; at += warpgroup_threads / 8 * row_bytes) {
      const Vec8 terms = load_vec8(&shared_at<Bf16>(box + at + own));
      for (int i = 0; i < vec8_size; ++i) totals.at[i] += terms.at[i];
    }
    __syncwarp();
  }

  __device__ void store() {
    if (place_ == nullptr) return;
    for (float& total : totals.at) {
      total += __shfl_xor_sync(full_warp_mask, total, 8);
      total += __shfl_xor_sync(full_warp_mask, total, 16);
    }
    if (lane() < 8) store_vec8(place_, totals);
  }

 private:
  int first_ = 0;
  int end_ = 0;
  float* place_ = nullptr;
};

template <class F>
__device__ void hand_over(const Partials& partials, int slot, const Sums& sums, const Vec8& x_totals) {
  uint4* const to = partials.place_of(slot);
#pragma unroll
  for (int i = 0; i < sum_vectors; ++i)
    to[i * warp_threads] = {sums[4 * i], sums[(4 * i) + 1], sums[(4 * i) + 2], sums[(4 * i) + 3]};
#pragma unroll
  for (int i = 0; F::is_x_transposed && i < vec8_size; ++i)
    reinterpret_cast<float*>(to + ((sum_vectors + (i / 4)) * warp_threads))[i % 4] = x_totals.at[i];
  partials.publish(slot);
}

template <class F>
__device__ void add_partials(const Partials& partials, int slot, Sums& sums, Vec8& x_totals) {
  partials.await(slot);
  const uint4* const from = partials.place_of(slot);
  const auto add = [](uint32_t& sum, uint32_t part) {
    sum = F::type == DType::i8 ? sum + part : __float_as_uint(__uint_as_float(sum) + __uint_as_float(part));
  };
#pragma unroll
  for (int i = 0; i < sum_vectors; ++i) {
    const uint4 parts = __ldcg(from + (i * warp_threads));
    add(sums[4 * i], parts.x);
    add(sums[(4 * i) + 1], parts.y);
    add(sums[(4 * i) + 2], parts.z);
    add(sums[(4 * i) + 3], parts.w);
  }
#pragma unroll
  for (int i = 0; F::is_x_transposed && i < vec8_size; ++i)
    x_totals.at[i] += __ldcg(reinterpret_cast<const float*>(from + ((sum_vectors + (i / 4)) * warp_threads)) + (i % 4));
}

template <class F, class Epilogue>
__device__ void compute(const Problem& problem, const Layer& layer, int index, const Segment& segment, int warpgroup,
                        Tiles& tiles, PendingTile<Epilogue>& pending) {
  Scaling<F::type, Epilogue> scaling;
  bool is_prepared = false;
  const auto prepare = [&] {
    const Job job = Job::of(layer.factors, index);
    pending.expect(layer, job);
    scaling.load(layer, job, pending.staging(), pending.registers());
    is_prepared = true;
  };

  SumsOfX x_sums;
  if constexpr (F::is_x_transposed) x_sums.begin(layer, Job::of(layer.factors, index), segment.first_step);
  // A turn can outlast a step. So a long mainloop spreads them out, and the two warpgroups take theirs alternately.
  const int room = segment.steps / (pending.turns + 1);
  const int short_period = room >= 2 ? 2 : 1;
  const int period = room >= 4 ? 4 : short_period;
  const auto has_turn = [&](int step) {
    return !is_prepared && ((step + 1 + (warpgroup * period / 2)) & (period - 1)) == 0;
  };
  typename Epilogue::Fetched inputs{};
  Sums sums;
  multiply<F>(
      sums, segment.steps, warpgroup, tiles,
      [&](int step) {
        if (has_turn(step)) pending.fetch(inputs);
      },
      [&](int step, uint32_t box) {
        if constexpr (F::is_x_transposed) x_sums.add(step, box);
        if (!has_turn(step)) return;
        if (pending.is_written()) {
          prepare();
        } else {
          pending.take_turn(inputs);
        }
      });
  if (!is_prepared) {
    pending.finish();
    prepare();
  }
  if (segment.is_partial()) {
    hand_over<F>(problem.partials, segment.slot, sums, x_sums.totals);
    pending.forget();
    return;
  }
#pragma unroll 1
  for (int part = 0; part < segment.incoming; ++part)
    add_partials<F>(problem.partials, segment.slot + part, sums, x_sums.totals);
  if constexpr (F::is_x_transposed) x_sums.store();
  pending.take(scaling, sums);
}

template <class F, class Epilogue>
__global__ void __launch_bounds__(threads_for(2), 1) gemm_kernel(const __grid_constant__ Problem problem) {
  Tiles tiles(0);
  const auto load = [&](const Layer& layer, int index, const Segment& segment) {
    load_factors<F>(layer.factors, Job::of(layer.factors, index), segment.first_step, segment.steps, tiles);
  };
  warp_specialize<2, 40>([&] { for_each_own_segment(problem, load); },
                         [&](int warpgroup) {
                           PendingTile<Epilogue> pending;
                           for_each_own_segment(problem, [&](const Layer& layer, int index, const Segment& segment) {
                             compute<F>(problem, layer, index, segment, warpgroup, tiles, pending);
                           });
                           pending.finish();
                         });
}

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

int64_t sample_tiles(const Gemm& gemm) { return round_up(divide_up(gemm.x.size(1), block_tokens), cluster_blocks); }

TileOrder order_of(const Gemm& gemm) {
  const int64_t samples = gemm.x.size(0);
  return TileOrder::of(samples == 1 ? divide_up(gemm.x.size(1), block_tokens) : samples * sample_tiles(gemm),
                       divide_up(gemm.y.size(2), gemm.up ? half_width : tile_width), /*allows_tail=*/true);
}

int steps_of(const Gemm& gemm) {
  return static_cast<int>(divide_up(gemm.x.size(2) * size_of(gemm.x.dtype()), row_bytes));
}

SplitK split_of(std::span<const Gemm> gemms, int clusters) {
  int jobs = 0;
  for (const Gemm& gemm : gemms) jobs += order_of(gemm).jobs();
  return SplitK::of(jobs, std::min(steps_of(gemms.front()), steps_of(gemms.back())), clusters);
}

Factors factors_of(const Gemm& gemm) {
  const auto boxes_of = [&](const Tensor& x) {
    const int64_t rows = is_transposed(x) ? box_rows : 2 * box_rows;
    return make_tensor_map(as_stored(x).unsqueeze(0),
                           {1, 1, rows, static_cast<int64_t>(row_bytes / size_of(x.dtype()))});
  };
  const CUtensorMap weight = boxes_of(gemm.weight.unsqueeze(0));
  return {.x = boxes_of(gemm.x),
          .weights = {weight, gemm.up ? boxes_of(gemm.up.unsqueeze(0)) : weight},
          .steps = steps_of(gemm),
          .sample_tiles = static_cast<int>(sample_tiles(gemm)),
          .is_gated = static_cast<bool>(gemm.up),
          .order = order_of(gemm)};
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
  const auto clusters = static_cast<int>(multiprocessor_count() / cluster_blocks);
  const double waves = split_of(gemms, clusters).waves(steps_of(gemms[0]), clusters);
  return static_cast<double>(products) / (waves * clusters * cluster_blocks * block_tokens * tile_width);
}

void launch(std::span<const Gemm> gemms) {
  const Gemm& first = gemms[0];
  Device& device = first.y.device();
  const Shape parts{1, order_of(first).across * warpgroup_warps, sample_tiles(first) * block_tokens};
  const Tensor x_parts = first.x_sums ? Tensor({parts, DType::f32}, device) : Tensor();
  const auto* const kernel = reinterpret_cast<const void*>(kernel_for(first));
  Grid grid{threads_for(2), cluster_blocks, Tiles::shared_bytes_for(1) + staging_bytes, 0};
  const SplitK split = split_of(gemms, resident_clusters(kernel, grid));
  grid.jobs = split.whole_jobs + split.split_jobs + split.helpers;
  const Tensor slots = split.slots() > 0 ? workspace(split.slots() * Partials::slot_bytes, device) : Tensor();
  thread_local std::mt19937_64 tickets(std::random_device{}());

  std::vector<Tensor> kept;
  const Layer layer = layer_of(first, x_parts, kept);
  const Problem problem{{layer, gemms.size() > 1 ? layer_of(gemms[1], {}, kept) : layer},
                        split,
                        {static_cast<uint4*>(slots.data()), tickets()}};
  launch_persistent(kernel, grid, &problem, first.y);
  if (first.x_sums) sum_parts(x_parts.narrow(2, 0, first.x.size(1)), first.x_sums);
}

}  // namespace upslope::cuda::hopper
