// Matrix products and convolutions, through oneDNN. A packed kernel of our own would be no faster on AVX2 or AVX-512.
// Nor would Strassen's method at these shapes, and it spreads one large token's rounding error into other tokens.

#include <dnnl.hpp>
#include <omp.h>

#include <algorithm>
#include <map>
#include <unordered_map>

#include "cpu/epilogue.h"
#include "cpu/kernels.h"
#include "cpu/runs.h"
#include "upslope/core/cancellation.h"
#include "upslope/core/copy.h"

namespace upslope::cpu {
namespace {

using dnnl::memory;

const dnnl::engine& engine() {
  static const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  return engine;
}

/// Returns the type to compute in. A 16-bit type for which the processor has no arithmetic is only a storage format.
DType arithmetic_for(DType dtype) {
  constexpr auto wanted = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_bf16);
  static const bool has_bf16 = (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & wanted) == wanted;
  return dtype == DType::bf16 && has_bf16 ? dtype : DType::f32;
}

memory::data_type type_of(DType dtype) {
  if (dtype == DType::f32) return memory::data_type::f32;
  return dtype == DType::bf16 ? memory::data_type::bf16 : memory::data_type::f16;
}

memory::desc describe(const Tensor& tensor) {
  if (!tensor) return {};
  return {memory::dims(tensor.shape().begin(), tensor.shape().end()), type_of(tensor.dtype()),
          memory::dims(tensor.strides().begin(), tensor.strides().end())};
}

/// Returns a contiguous tensor with standard strides, even on axes of size 1: oneDNN picks its fast kernels by the
/// strides.
Tensor plain(const Tensor& tensor, DType dtype) {
  return tensor ? contiguous(cast(tensor, dtype)).reshape(tensor.shape()) : tensor;
}

/// Works like plain(), but returns the transpose of such a tensor if that avoids a copy.
Tensor plain_either_way(const Tensor& x, DType dtype) {
  const Tensor turned = x.transpose(-1, -2);
  return !x.is_contiguous() && turned.is_contiguous() ? plain(turned, dtype).transpose(-1, -2) : plain(x, dtype);
}

/// Returns make()'s plan for tensors of these layouts. oneDNN caches its kernels but not its choice among them, which
/// takes longer than a small product does. `key` has whatever else the plan depends on.
template <class Make>
auto cached_plan(std::initializer_list<const Tensor*> tensors, std::vector<int64_t> key, const Make& make) {
  constexpr size_t most_plans = 256;
  thread_local std::map<std::vector<int64_t>, decltype(make())> plans;
  key.push_back(omp_get_max_threads());
  for (const Tensor* tensor : tensors) {
    key.push_back(*tensor ? tensor->rank() : -1);
    if (!*tensor) continue;
    key.push_back(static_cast<int64_t>(tensor->dtype()));
    key.insert(key.end(), tensor->shape().begin(), tensor->shape().end());
    key.insert(key.end(), tensor->strides().begin(), tensor->strides().end());
  }
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  if (plans.size() == most_plans) plans.clear();
  return plans.emplace(std::move(key), make()).first->second;
}

/// Collects the arguments and post-ops of one oneDNN primitive, and runs it once.
class Invocation {
 public:
  explicit Invocation(Device& device) : device_(&device) {}

  void bind(int argument, const Tensor& tensor) { bind(argument, tensor, describe(tensor)); }

  void bind(int argument, const Tensor& tensor, const memory::desc& layout) {
    if (!tensor) return;
    alive_.push_back(tensor);
    arguments_[argument] = memory(layout, engine(), tensor.data());
  }

  void then_add(const Tensor& other) {
    if (!other) return;
    bind(DNNL_ARG_ATTR_MULTIPLE_POST_OP(0) | DNNL_ARG_SRC_1, other);
    post_ops_.append_binary(dnnl::algorithm::binary_add, describe(other));
  }

  dnnl::primitive_attr attributes() const {
    dnnl::primitive_attr attributes;
    attributes.set_post_ops(post_ops_);
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    return attributes;
  }

  Tensor room_for(const memory::desc& layout) const {
    return {{{divide_up(static_cast<int64_t>(layout.get_size()), sizeof(float))}, DType::f32}, *device_};
  }

  void run(const dnnl::primitive_desc_base& plan) {
    bind(DNNL_ARG_SCRATCHPAD, room_for(plan.scratchpad_desc()), plan.scratchpad_desc());
    dnnl::stream stream(engine());
    dnnl::primitive(plan.get()).execute(stream, arguments_);
    stream.wait();
  }

 private:
  Device* device_;
  dnnl::post_ops post_ops_;
  std::unordered_map<int, memory> arguments_;
  std::vector<Tensor> alive_;
};

/// Calls compute(result). The result is y itself if `arithmetic` can write y's type, or else an fp32 tensor that is
/// then copied to y.
template <class Compute>
void into(const Tensor& y, DType arithmetic, const Compute& compute) {
  const bool direct = y.dtype() == arithmetic || y.dtype() == DType::f32;
  const Tensor result = direct ? y : Tensor({y.shape(), DType::f32}, y.device());
  compute(result);
  if (!direct) copy(result, y);
}

/// `b` stays in its stored type if oneDNN has a fast kernel that converts it on the fly.
void multiply(const Tensor& a, Tensor b, const Tensor& y) {
  Invocation call(y.device());
  const auto plan_for = [&](bool may_fail) {
    return cached_plan({&a, &b, &y}, {}, [&] {
      return dnnl::matmul::primitive_desc(engine(), describe(a), describe(b), describe(y), call.attributes(), may_fail);
    });
  };
  auto plan = plan_for(b.dtype() != a.dtype());
  if (b.dtype() != a.dtype() && (!plan || std::string_view(plan.impl_info_str()).starts_with("ref"))) {
    b = cast(b.transpose(-1, -2), a.dtype()).transpose(-1, -2);
    plan = plan_for(false);
  }
  call.bind(DNNL_ARG_SRC, a);
  call.bind(DNNL_ARG_WEIGHTS, b);
  call.bind(DNNL_ARG_DST, y);
  call.run(plan);
}

void matmul(const op::Matmul& /*op*/, const Tensor& a, const Tensor& b, const Tensor& y) {
  const DType arithmetic = arithmetic_for(a.dtype());
  into(y, arithmetic, [&](const Tensor& result) {
    multiply(plain_either_way(a, arithmetic), plain_either_way(b, arithmetic), result);
  });
}

/// Computes the fp32 sums = x weight^T. x must be contiguous, and so must either the weight or its transpose.
void project(const Tensor& x, const Tensor& weight, const Tensor& sums) {
  // From this many tokens on, sgemm is enough faster than the matmul primitive to repay converting the weight to fp32.
  constexpr int64_t many_tokens = 256;
  if (x.dtype() != DType::f32 || x.size(0) < many_tokens) {
    multiply(x, weight.transpose(0, 1), sums);
    return;
  }
  const bool by_rows = weight.is_contiguous();
  const Tensor wide = cast(by_rows ? weight : weight.transpose(0, 1), DType::f32);
  const int64_t in = weight.size(1);
  const int64_t out = weight.size(0);
  // A matmul that takes seconds runs in blocks of rows, so that it can be cancelled between them. Each block packs the
  // weight again, so a block must have enough rows to amortise that.
  const int64_t least_rows = std::max<int64_t>(8192, (int64_t{1} << 36) / std::max<int64_t>(in * out, 1));
  const int64_t block_rows = divide_up(x.size(0), std::max<int64_t>(x.size(0) / least_rows, 1));
  for (int64_t row = 0; row < x.size(0); row += block_rows) {
    CancellationScope::poll();
    dnnl::error::wrap_c_api(dnnl_sgemm('N', by_rows ? 'T' : 'N', std::min(block_rows, x.size(0) - row), out, in, 1,
                                       x.data<float>() + (row * in), in, wide.data<float>(), wide.size(1), 0,
                                       sums.data<float>() + (row * out), out),
                            "could not multiply");
  }
}

// The epilogue is a separate pass, because as oneDNN's post-ops it slowed the matmul by up to a third.
void linear(const op::Linear& op, const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& gate,
            const Tensor& residual, const Tensor& y) {
  const Tensor sums = as_rows(y.dtype() == DType::f32 ? y : Tensor({y.shape(), DType::f32}, y.device()));
  project(plain(as_rows(x), arithmetic_for(x.dtype())), plain_either_way(weight, weight.dtype()), sums);

  const Epilogue epilogue(op.activation, bias, gate, residual, y);
  const int64_t width = weight.size(0);
  parallel_for(y.device(), sums.size(0), width, width, [&](int64_t row, float* buffer) {
    epilogue.write(row, 0, width, sums.data<float>() + (row * width), buffer);
  });
}

void convolution(const op::Convolution& op, const Tensor& x, const Tensor& weight, const Tensor& bias,
                 const Tensor& residual, const Tensor& y) {
  const DType arithmetic = arithmetic_for(x.dtype());
  // oneDNN lists the channel axis second, whatever the layout in memory.
  const auto named = [](const Tensor& tensor, DType dtype) {
    return tensor ? plain(tensor, dtype).permute({0, 4, 1, 2, 3}) : tensor;
  };
  const Tensor input = named(x, arithmetic);
  const Tensor filters = named(weight, arithmetic);
  const Tensor offsets = plain(bias, DType::f32);
  const memory::dims stride(op.stride.begin(), op.stride.end());
  const memory::dims padding(op.padding.begin(), op.padding.end());

  into(y, arithmetic, [&](const Tensor& result) {
    const Tensor output = named(result, result.dtype());
    Invocation call(y.device());
    const Tensor added = named(residual, arithmetic);
    call.then_add(added);
    memory::dims window = stride;
    window.insert(window.end(), padding.begin(), padding.end());
    const auto plan = cached_plan({&input, &filters, &offsets, &added, &output}, std::move(window), [&] {
      return dnnl::convolution_forward::primitive_desc(
          engine(), dnnl::prop_kind::forward_inference, dnnl::algorithm::convolution_direct, describe(input),
          memory::desc(describe(filters).get_dims(), type_of(arithmetic), memory::format_tag::any), describe(offsets),
          describe(output), stride, padding, padding, call.attributes());
    });

    Invocation reorder(y.device());
    const Tensor blocked = reorder.room_for(plan.weights_desc());
    reorder.bind(DNNL_ARG_FROM, filters);
    reorder.bind(DNNL_ARG_TO, blocked, plan.weights_desc());
    reorder.run(dnnl::reorder::primitive_desc(engine(), describe(filters), engine(), plan.weights_desc(),
                                              reorder.attributes()));

    call.bind(DNNL_ARG_SRC, input);
    call.bind(DNNL_ARG_WEIGHTS, blocked, plan.weights_desc());
    call.bind(DNNL_ARG_BIAS, offsets);
    call.bind(DNNL_ARG_DST, output);
    call.run(plan);
  });
}

}  // namespace

void add_product_kernels(KernelTable& table) {
  table.add(matmul);
  table.add(linear);
  table.add(convolution);
}

}  // namespace upslope::cpu
