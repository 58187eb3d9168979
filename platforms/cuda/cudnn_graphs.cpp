#include "cuda/cudnn_graphs.h"

#include <cudnn_frontend.h>

#include <bit>
#include <functional>
#include <map>

#include "cuda/runtime.h"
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
  Node input(size_t place) const { return graph_->tensor(describe(fe::graph::Tensor_attributes(), place)); }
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

/// The heuristic's first choice among the exact and repeatable kernels; null where there is none.
std::shared_ptr<Graph> build(const std::vector<Tensor>& tensors, const std::function<void(const Wiring&)>& wire) {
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
  graph->deselect_numeric_notes(refused).deselect_workspace_greater_than(most_workspace);
  return graph->check_support().is_good() && graph->build_plans().is_good() ? graph : nullptr;
}

/// `key` holds the attributes that `wire` reads.
bool run(std::vector<int64_t> key, const std::vector<Tensor>& tensors, const std::function<void(const Wiring&)>& wire) {
  std::unordered_map<int64_t, void*> pointers;
  for (const Tensor& tensor : tensors) {
    key.insert(key.end(), {static_cast<int64_t>(tensor.dtype()), tensor.rank()});
    key.insert(key.end(), tensor.shape().begin(), tensor.shape().end());
    key.insert(key.end(), tensor.strides().begin(), tensor.strides().end());
    pointers.emplace(std::ssize(pointers) + 1, tensor.data());
  }
  // Never freed: at a thread's end the driver may already be gone.
  thread_local auto& graphs = *new std::map<std::pair<const Device*, std::vector<int64_t>>, std::shared_ptr<Graph>>();
  auto found = graphs.find({&tensors[0].device(), key});
  if (found == graphs.end()) found = graphs.emplace(std::pair{&tensors[0].device(), key}, build(tensors, wire)).first;
  const Graph* graph = found->second.get();
  if (graph == nullptr) return false;

  const Tensor scratch = workspace(static_cast<size_t>(graph->get_workspace_size()), tensors[0].device());
  auto status = graph->execute(handle_for(tensors[0]), pointers, scratch.data());
  if (status.is_bad()) throw Error("cuDNN failed: {}", status.get_message());
  return true;
}

}  // namespace

bool cudnn_attention(float scale, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& y,
                     const Tensor& log_sum_exp) {
  std::vector<Tensor> tensors{q, k, v, y};
  if (log_sum_exp) tensors.push_back(log_sum_exp.unsqueeze(-1));
  return run({std::bit_cast<int32_t>(scale)}, tensors, [&](const Wiring& wiring) {
    const auto options =
        fe::graph::SDPA_attributes().set_generate_stats(static_cast<bool>(log_sum_exp)).set_attn_scale(scale);
    const auto [result, statistics] = wiring.graph().sdpa(wiring.input(0), wiring.input(1), wiring.input(2), options);
    wiring.output(result, 3);
    if (log_sum_exp) wiring.output(statistics, 4);
  });
}

bool cudnn_convolution(const op::Convolution& op, const Tensor& x, const Tensor& weight, const Tensor& y) {
  const std::vector<int64_t> stride(op.stride.begin(), op.stride.end());
  const std::vector<int64_t> padding(op.padding.begin(), op.padding.end());
  std::vector<int64_t> key = stride;
  key.insert(key.end(), padding.begin(), padding.end());
  return run(key, {x, weight, y}, [&](const Wiring& wiring) {
    const auto options =
        fe::graph::Conv_fprop_attributes().set_stride(stride).set_padding(padding).set_dilation({1, 1, 1});
    wiring.output(wiring.graph().conv_fprop(wiring.input(0), wiring.input(1), options), 2);
  });
}

}  // namespace upslope::cuda
