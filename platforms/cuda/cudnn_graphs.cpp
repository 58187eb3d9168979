#include "cuda/cudnn_graphs.h"

#include <cudnn_frontend.h>
#include <fmt/ranges.h>

#include <bit>
#include <functional>
#include <map>

#include "cuda/runtime.h"
#include "cuda/tuning.h"
#include "upslope/core/device.h"
#include "upslope/core/error.h"

namespace upslope::cuda {
namespace {

namespace fe = cudnn_frontend;
using Graph = fe::graph::Graph;
using Node = std::shared_ptr<fe::graph::Tensor_attributes>;

constexpr int64_t most_workspace = int64_t{256} << 20;

cudnnHandle_t handle_for(const Tensor& tensor) {
  const auto check_cudnn = [](cudnnStatus_t status) {
    require<Error>(status == CUDNN_STATUS_SUCCESS, "cuDNN failed to start: {}", cudnnGetErrorString(status));
  };
  thread_local std::map<const Device*, cudnnHandle_t> handles;
  cudnnHandle_t& handle = handles[&tensor.device()];
  if (handle == nullptr) check_cudnn(cudnnCreate(&handle));
  check_cudnn(cudnnSetStream(handle, stream_of(tensor)));
  return handle;
}

fe::DataType_t type_of(DType dtype) {
  if (dtype == DType::f32) return fe::DataType_t::FLOAT;
  return dtype == DType::bf16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::HALF;
}

/// Ties a graph's nodes to the tensors of a call, by their places in it.
class Wiring {
 public:
  Wiring(Graph& graph, const std::vector<Tensor>& tensors) : graph_(&graph), tensors_(&tensors) {}

  Graph& graph() const { return *graph_; }
  size_t count() const { return tensors_->size(); }
  Node input(size_t place) const { return graph_->tensor(describe(fe::graph::Tensor_attributes(), place)); }
  /// The 64-bit number that a tensor starts with.
  Node number(size_t place) const {
    return graph_->tensor(describe(fe::graph::Tensor_attributes(), place)
                              .set_data_type(fe::DataType_t::INT64)
                              .set_dim({1, 1, 1, 1})
                              .set_stride({1, 1, 1, 1}));
  }
  void output(const Node& node, size_t place) const { describe(*node, place).set_output(true); }

 private:
  template <class Attributes>
  fe::graph::Tensor_attributes& describe(Attributes&& attributes, size_t place) const {
    const Tensor& tensor = (*tensors_)[place];
    return attributes.set_uid(static_cast<int64_t>(place) + 1)
        .set_data_type(type_of(tensor.dtype()))
        .set_dim({tensor.shape().begin(), tensor.shape().end()})
        .set_stride({tensor.strides().begin(), tensor.strides().end()});
  }

  Graph* graph_;
  const std::vector<Tensor>* tensors_;
};

/// Exact plans are also repeatable, and need little workspace. Tuned ones are exact too.
enum class Plans : uint8_t { exact, tuned, any };

/// The heuristic's first choice; null where there is none.
std::shared_ptr<Graph> build(const std::vector<Tensor>& tensors, Plans plans,
                             const std::function<void(const Wiring&)>& wire) {
  using Note = fe::NumericalNote_t;
  auto graph = std::make_shared<Graph>();
  graph->set_io_data_type(type_of(tensors[0].dtype()))
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  wire(Wiring(*graph, tensors));
  if (graph->validate().is_bad() || graph->build_operation_graph(handle_for(tensors[0])).is_bad() ||
      graph->create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}).is_bad()) {
    return nullptr;
  }
  std::vector<Note> refused{Note::NONDETERMINISTIC, Note::DOWN_CONVERT_INPUTS, Note::REDUCED_PRECISION_REDUCTION,
                            Note::WINOGRAD, Note::FFT};
  if (tensors[0].dtype() == DType::f32) refused.push_back(Note::TENSOR_CORE);  // which would mean TF32
  if (plans != Plans::any) graph->deselect_numeric_notes(refused).deselect_workspace_greater_than(most_workspace);
  return graph->check_support().is_good() && graph->build_plans().is_good() ? graph : nullptr;
}

/// A graph, and which of its kernels runs.
class Plan {
 public:
  Plan(std::shared_ptr<Graph> graph, std::string problem) : graph_(std::move(graph)), problem_(std::move(problem)) {
    std::string first;
    check_status(graph_->get_plan_name(first));
    require<Error>(choose(first), "cuDNN has lost its kernel {}", first);
  }

  void run(const std::vector<Tensor>& tensors) const { check_status(start(kernel_, tensors)); }

  /// For a graph from two dense tensors to a third. Timing takes about a tenth of a second, so it waits for a problem
  /// that keeps coming.
  void tune(const std::vector<Tensor>& tensors) {
    constexpr int64_t timed_call = 32;
    if (is_tuned_) return;
    if (++calls_ == 1) is_tuned_ = choose(recalled_choice(problem_));
    if (calls_ < timed_call) return;
    is_tuned_ = true;
    try {
      const std::vector trial{noise_like(tensors[0]), noise_like(tensors[1]), tensors[2]};
      kernel_ =
          quickest_alike(candidates(trial), [&](int64_t kernel) { check_status(start(kernel, trial)); }, tensors[2]);
    } catch (const OutOfMemory&) {
      return;  // the job itself still fits
    }
    remember_choice(problem_, name_of(kernel_));
  }

 private:
  static void check_status(fe::error_t status) {
    if (status.is_bad()) throw Error("cuDNN failed: {}", status.get_message());
  }

  std::string name_of(int64_t kernel) const {
    std::string name;
    check_status(graph_->get_plan_name_at_index(kernel, name));
    return name;
  }

  bool choose(const std::string& name) {
    for (int64_t kernel = 0; kernel < graph_->get_execution_plan_count(); ++kernel) {
      if (name_of(kernel) != name || graph_->build_plan_at_index(kernel).is_bad()) continue;
      kernel_ = kernel;
      return true;
    }
    return false;
  }

  /// The heuristic's first that work.
  std::vector<int64_t> candidates(const std::vector<Tensor>& trial) const {
    constexpr size_t most = 32;
    std::vector kernels{kernel_};
    for (int64_t next = kernel_ + 1; next < graph_->get_execution_plan_count() && kernels.size() < most; ++next) {
      if (graph_->build_plan_at_index(next).is_good() && start(next, trial).is_good()) kernels.push_back(next);
    }
    return kernels;
  }

  fe::error_t start(int64_t kernel, const std::vector<Tensor>& tensors) const {
    std::unordered_map<int64_t, void*> pointers;
    for (const Tensor& tensor : tensors) pointers.emplace(std::ssize(pointers) + 1, tensor.data());
    const auto bytes = static_cast<size_t>(graph_->get_workspace_size_plan_at_index(kernel));
    const Tensor scratch = workspace(bytes, tensors[0].device());
    return graph_->execute_plan_at_index(handle_for(tensors[0]), pointers, scratch.data(), kernel);
  }

  std::shared_ptr<Graph> graph_;
  std::string problem_;
  int64_t kernel_ = 0;
  int64_t calls_ = 0;
  bool is_tuned_ = false;
};

/// `key` holds the attributes that `wire` reads.
bool run(std::vector<int64_t> key, const std::vector<Tensor>& tensors, Plans plans,
         const std::function<void(const Wiring&)>& wire) {
  for (const Tensor& tensor : tensors) {
    key.insert(key.end(), {static_cast<int64_t>(tensor.dtype()), tensor.rank()});
    key.insert(key.end(), tensor.shape().begin(), tensor.shape().end());
    key.insert(key.end(), tensor.strides().begin(), tensor.strides().end());
  }
  // Never freed: at a thread's end the driver may already be gone.
  thread_local auto& known = *new std::map<std::pair<const Device*, std::vector<int64_t>>, std::unique_ptr<Plan>>();
  const Device& device = tensors[0].device();
  auto found = known.find({&device, key});
  if (found == known.end()) {
    const std::shared_ptr<Graph> graph = build(tensors, plans, wire);
    const std::string problem = fmt::format("{} {} {}", device.traits().description, cudnnGetVersion(), key);
    found = known.emplace(std::pair{&device, key}, graph ? std::make_unique<Plan>(graph, problem) : nullptr).first;
  }
  Plan* plan = found->second.get();
  if (plan == nullptr) return false;
  if (plans == Plans::tuned) plan->tune(tensors);
  plan->run(tensors);
  return true;
}

std::vector<int64_t> key_of(const CudnnAttention& call) {
  return {std::bit_cast<int32_t>(call.scale), std::bit_cast<int32_t>(call.dropout), call.band.from_bottom_right ? 1 : 0,
          call.band.before.value_or(-1), call.band.after.value_or(-1)};
}

/// With dropout, a call's last two tensors are the generator's seed and offset, each a 64-bit number on the device.
void add_generator(const CudnnAttention& call, std::vector<Tensor>& tensors) {
  if (call.dropout == 0) return;
  const auto words = std::bit_cast<std::array<int32_t, 8>>(std::array<uint64_t, 4>{call.seed});
  for (const Tensor& number : Tensor::from_host(words, {8}, call.q.device()).chunk<2>(0)) tensors.push_back(number);
}

template <class Options>
Options options_of(const CudnnAttention& call, const Wiring& wiring) {
  Options options;
  options.set_attn_scale(call.scale);
  if (call.band.from_bottom_right) options.set_diagonal_alignment(fe::DiagonalAlignment_t::BOTTOM_RIGHT);
  if (call.band.before) options.set_diagonal_band_left_bound(*call.band.before + 1);  // it counts the diagonal
  if (call.band.after) options.set_diagonal_band_right_bound(*call.band.after);
  if (call.dropout > 0) {
    options.set_dropout(call.dropout, wiring.number(wiring.count() - 2), wiring.number(wiring.count() - 1));
  }
  return options;
}

}  // namespace

bool cudnn_attention(const CudnnAttention& call) {
  const bool wants_statistics = static_cast<bool>(call.log_sum_exp);
  std::vector<Tensor> tensors{call.q, call.k, call.v, call.y};
  if (wants_statistics) tensors.push_back(call.log_sum_exp.unsqueeze(-1));
  add_generator(call, tensors);
  return run(key_of(call), tensors, Plans::exact, [&](const Wiring& wiring) {
    auto options = options_of<fe::graph::SDPA_attributes>(call, wiring);
    options.set_generate_stats(wants_statistics);
    const auto [result, statistics] = wiring.graph().sdpa(wiring.input(0), wiring.input(1), wiring.input(2), options);
    wiring.output(result, 3);
    if (wants_statistics) wiring.output(statistics, 4);
  });
}

bool cudnn_attention_backward(const CudnnAttention& call, const Tensor& dy, const std::array<Tensor, 3>& gradients) {
  std::vector<Tensor> tensors{call.q, call.k, call.v, call.y, dy, call.log_sum_exp.unsqueeze(-1)};
  const size_t inputs = tensors.size();
  tensors.insert(tensors.end(), gradients.begin(), gradients.end());
  add_generator(call, tensors);
  return run(key_of(call), tensors, Plans::any, [&](const Wiring& wiring) {
    const auto results = wiring.graph().sdpa_backward(wiring.input(0), wiring.input(1), wiring.input(2),
                                                      wiring.input(3), wiring.input(4), wiring.input(5),
                                                      options_of<fe::graph::SDPA_backward_attributes>(call, wiring));
    for (size_t i = 0; i < results.size(); ++i) wiring.output(results[i], inputs + i);
  });
}

bool cudnn_convolution(const op::Convolution& op, const Tensor& x, const Tensor& weight, const Tensor& y) {
  const std::vector<int64_t> stride(op.stride.begin(), op.stride.end());
  const std::vector<int64_t> padding(op.padding.begin(), op.padding.end());
  std::vector<int64_t> key = stride;
  key.insert(key.end(), padding.begin(), padding.end());
  constexpr int64_t least_tuned = int64_t{1} << 33;  // multiplications, or some tens of microseconds
  const bool is_large = y.count() * (weight.count() / weight.size(0)) >= least_tuned;
  return run(key, {x, weight, y}, is_large ? Plans::tuned : Plans::exact, [&](const Wiring& wiring) {
    const auto options =
        fe::graph::Conv_fprop_attributes().set_stride(stride).set_padding(padding).set_dilation({1, 1, 1});
    wiring.output(wiring.graph().conv_fprop(wiring.input(0), wiring.input(1), options), 2);
  });
}

}  // namespace upslope::cuda
