#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "upslope/core/stream.h"
#include "upslope/core/tensor.h"

namespace upslope {

class MemoryPool;

/// Runs the same work repeatedly on new inputs of the same shapes, as a CUDA graph or a platform's equivalent. The
/// first call runs eagerly. The second captures the graph, and from then on a call is one launch. The graph keeps the
/// memory of its temporaries.
///
/// Every call runs eagerly if the device has no graphs, or if an Observer is watching the ops.
class GraphRunner {
 public:
  /// The work must queue the same kernels at each call, and make no transfer.
  using Work = std::function<Tensor(std::span<const Tensor> inputs)>;

  explicit GraphRunner(Work work) : work_(std::move(work)) {}
  GraphRunner(const GraphRunner&) = delete;
  GraphRunner& operator=(const GraphRunner&) = delete;
  ~GraphRunner();

  Tensor operator()(std::span<const Tensor> inputs);
  bool has_graph() const { return graph_ != nullptr; }

 private:
  void capture(std::span<const Tensor> inputs);

  Work work_;
  int64_t calls_ = 0;
  std::vector<Tensor> inputs_;
  Tensor output_;
  MemoryPool* pool_ = nullptr;
  std::vector<void*> held_;
  std::unique_ptr<Graph> graph_;
};

}  // namespace upslope
