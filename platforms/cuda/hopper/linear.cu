// Linear layers in bf16 or 8 bits, fused with their whole epilogue. One launch can run two layers of one kind.

#include <optional>

#include "cuda/hopper/linear_epilogue.cuh"
#include "cuda/kernels.h"
#include "cuda/runtime.h"
#include "upslope/core/copy.h"
#include "upslope/core/lossy_attributes.h"
#include "upslope/core/product_attributes.h"

namespace upslope::cuda::hopper {
namespace {

using namespace linear_mainloop;

/// The second layer's jobs follow the first's, and so go to the SMs that the first one's last wave leaves idle.
struct Problem {
  Layer layers[2];
  int jobs;
};

template <DType Type>
__device__ void multiply(uint32_t (&sums)[128], int depth, int warpgroup, Tiles& tiles) {
  Tiles coming = tiles;
  for (int done = 0; done < depth; done += tile_depth) {
    const uint32_t tile = coming.consumer_wait();
    coming = coming.next();
    const uint64_t x = matrix_descriptor<tile_depth>(tile + (warpgroup * warpgroup_tokens * tile_depth));
    const uint64_t weight = matrix_descriptor<tile_depth>(tile + x_bytes);
    wgmma_fence();
#pragma unroll
    for (uint32_t at = 0; at < tile_depth; at += step_bytes) {
      wgmma_n256<Type>(sums, advanced(x, at), advanced(weight, at), done > 0 || at > 0);
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (done > 0) tiles.consumer_release();
  }
}

template <DType Type, Fusion Kind>
__global__ void __launch_bounds__(threads_for(2), 1) linear_kernel(const __grid_constant__ Problem problem) {
  __shared__ Columns columns[2];
  Tiles tiles(0);
  const auto for_each_own_job = [&](auto body) {
    for_each_job<cluster_blocks>(problem.jobs, [&](int index) {
      const int of_first = problem.layers[0].factors.order.jobs();
      const Layer& layer = problem.layers[index < of_first ? 0 : 1];
      body(layer, Job(layer.factors, index < of_first ? index : index - of_first));
    });
  };
  const auto compute = [&](int warpgroup) {
    for_each_own_job([&](const Layer& layer, const Job& job) {
      Epilogue<Type, Kind> epilogue(layer, job);
      uint32_t sums[128];
      multiply<Type>(sums, layer.factors.depth, warpgroup, tiles);
      epilogue.share(columns[warpgroup], warpgroup);
      wgmma_wait<0>();
      fence_operand(sums);
      tiles.consumer_release();
      epilogue.write(sums, columns[warpgroup]);
    });
  };
  warp_specialize(
      [&] { for_each_own_job([&](const Layer& layer, const Job& job) { load_factors(layer.factors, job, tiles); }); },
      compute);
}

/// A call of one of the ops that the kernel serves. The tensors that the op lacks are absent.
struct Request {
  Fusion fusion = Fusion::plain;
  Activation activation = Activation::none;
  float epsilon = 0;
  Tensor x{};
  Tensor x_scales{};
  Tensor weight{};
  Tensor weight_scales{};
  Tensor bias{};
  Tensor gate{};
  Tensor residual{};
  std::array<Tensor, 2> norm_weights{};
  Tensor rotation{};
  Tensor y_scales{};
  Tensor y{};

  /// Every op that can be 8-bit starts with these four inputs.
  static Request with_factors(std::span<const Tensor> in, Fusion fusion) {
    return {.fusion = fusion, .x = in[0], .x_scales = in[1], .weight = in[2], .weight_scales = in[3]};
  }

  /// Returns nothing if the kernel cannot compute the call.
  static std::optional<Request> of(const Call& call) {
    const std::span<const Tensor> in = call.inputs;
    Request made;
    if (const auto* op = call.as<op::Linear>()) {
      made = {
          .activation = op->activation, .x = in[0], .weight = in[1], .bias = in[2], .gate = in[3], .residual = in[4]};
    } else if (const auto* quantized = call.as<op::QuantizedLinear>()) {
      made = with_factors(in, in[7] ? Fusion::to_fp8 : Fusion::plain);
      made.activation = quantized->activation;
      made.bias = in[4];
      made.gate = in[5];
      made.residual = in[6];
      made.y_scales = in[7];
    } else if (call.name == op::LinearSwiGlu::name) {
      made = with_factors(in, Fusion::swiglu);
    } else if (const auto* qkv = call.as<op::LinearQkv>(); qkv != nullptr && in[5].size(0) == head_dim) {
      made = with_factors(in, Fusion::rotary);
      made.epsilon = qkv->epsilon;
      made.bias = in[4];
      made.norm_weights = {in[5], in[6]};
      made.rotation = in[7];
    } else {
      return std::nullopt;
    }
    made.y = call.outputs[0];
    return made.is_possible() ? std::optional(made) : std::nullopt;
  }

  bool is_possible() const {
    if (x.rank() != 3 || x.count() == 0 || x.size(1) >= INT32_MAX / 2 || weight.dtype() != x.dtype()) return false;
    if ((y.dtype() != DType::bf16 && y.dtype() != DType::fp8) || y.size(2) % quad_outputs != 0) return false;
    if (activation != Activation::none && (activation != Activation::gelu_tanh || residual)) return false;
    const auto has_own_rows = [](const Tensor& rows) {
      return has_aligned_rows(rows) && rows.stride(-2) >= rows.size(-1);
    };
    return has_own_rows(x) && has_own_rows(weight) && has_aligned_rows(residual) && has_aligned_rows(y);
  }

  int jobs() const { return Factors::order_of(x, weight, /*allows_tail=*/true).jobs(); }

  /// Puts the small tensors in the layouts that the kernel reads. The request must outlive the launch.
  Layer prepare() {
    for (Tensor* table : {&x_scales, &weight_scales, &bias, &gate, &y_scales}) *table = contiguous(*table);
    for (Tensor& table : norm_weights) table = contiguous(table);
    rotation = packed(rotation, DType::f32);
    return {.factors = Factors::of(x, weight, /*allows_tail=*/true, fusion == Fusion::swiglu),
            .x_scales = x_scales.data<float>(),
            .weight_scales = weight_scales.data<float>(),
            .bias = Elements(bias),
            .gates = gate.data<float>(),
            .residual = StridedRows<const __nv_bfloat16>(residual),
            .norm_weights = {norm_weights[0].data<float>(), norm_weights[1].data<float>()},
            .rotation = rotation.data<float>(),
            .y_scales = y_scales.data<float>(),
            .y = StridedRows<uint8_t>(y),
            .epsilon = epsilon,
            .has_gelu = activation == Activation::gelu_tanh,
            .tokens = static_cast<int>(x.size(1)),
            .outputs = static_cast<int>(y.size(2))};
  }
};

template <DType Type>
auto kernel_for(Fusion fusion) {
  if (fusion == Fusion::swiglu) return linear_kernel<Type, Fusion::swiglu>;
  return fusion == Fusion::rotary ? linear_kernel<Type, Fusion::rotary> : linear_kernel<Type, Fusion::plain>;
}

void launch(Request first, std::optional<Request> second = {}) {
  const Layer layer = first.prepare();
  const Problem problem{{layer, second ? second->prepare() : layer}, first.jobs() + (second ? second->jobs() : 0)};
  auto kernel = kernel_for<DType::bf16>(first.fusion);
  if (first.x.dtype() == DType::i8) kernel = kernel_for<DType::i8>(first.fusion);
  if (first.x.dtype() == DType::fp8) kernel = kernel_for<DType::fp8>(first.fusion);
  if (first.fusion == Fusion::to_fp8) kernel = linear_kernel<DType::fp8, Fusion::to_fp8>;
  launch_persistent(reinterpret_cast<const void*>(kernel), grid_for(problem.jobs), &problem, first.y);
}

/// Whether a launch of this many jobs keeps enough of the SMs busy to beat cuBLASLt, which has tiles of many sizes. The
/// more passes over the result that the fusion saves, the fewer it takes.
bool beats_cublas(const Request& request, int jobs) {
  constexpr int64_t short_depth = 512;
  const double busy = jobs / static_cast<double>(round_up(jobs, multiprocessor_count() / cluster_blocks));
  return request.x.size(2) <= short_depth || busy >= (request.fusion == Fusion::plain ? 0.93 : 0.7);
}

bool gains_alone(const Request& request) {
  const auto [tokens, in] = std::pair(request.x.size(1), request.x.size(2));
  // In 8 bits cuBLASLt always needs a second pass. But a short text's long sums would keep only a few SMs busy.
  if (request.x.dtype() != DType::bf16)
    return tokens > block_tokens || in <= std::max<int64_t>(2 * request.y.size(2), 4096);
  // With many more tokens than inputs, cuBLASLt's product takes a gate that is folded into the weights.
  const bool saves_a_pass = request.fusion != Fusion::plain || (request.gate && tokens < 2 * in);
  return saves_a_pass && beats_cublas(request, request.jobs());
}

}  // namespace

bool run_linear(const Call& call) {
  const std::optional<Request> request = Request::of(call);
  if (!request || !gains_alone(*request)) return false;
  launch(*request);
  return true;
}

bool run_linears(const Call& one, const Call& other) {
  std::optional<Request> first = Request::of(one);
  std::optional<Request> second = Request::of(other);
  if (!first || !second || first->fusion != second->fusion || first->x.dtype() != second->x.dtype()) return false;
  if (first->x.dtype() == DType::bf16 && !beats_cublas(*first, first->jobs() + second->jobs())) return false;
  if (first->jobs() < second->jobs()) first.swap(second);
  launch(*first, second);
  return true;
}

}  // namespace upslope::cuda::hopper
