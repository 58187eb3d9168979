#pragma once

#include <array>
#include <memory>

#include "upslope/sampling/stage_runner.h"

namespace upslope {

/// Lets a prompt replay the graphs that were captured for an earlier one.
///
/// A graph reads the tensors that binding made, such as the rotary table and the text's keys, at fixed addresses. So
/// the earlier prompt's runner is kept, and the new prompt's tensors are copied over its own. That is done only if the
/// settings, the sequence and the sizes of all those tensors are the same, since the blocks then queue the same work.
class KeptGraphs {
 public:
  using Bind = std::function<std::unique_ptr<StageRunner>()>;

  /// Forgets the graphs unless they are for these settings, whatever their prompt and seed.
  void begin_prompt(const Settings& settings);
  /// Returns the result of `bind`, which replays the graph that is kept for `branch` if it can. Otherwise its own graph
  /// is kept. The runner must take all of the prompt's steps.
  std::shared_ptr<StageRunner> runner(size_t branch, Device& device, const Bind& bind);

  bool empty() const { return !kept_[0].runner; }
  /// Call this whenever the transformer's tensors are replaced.
  void clear() { kept_ = {}; }

 private:
  struct Kept {
    std::shared_ptr<StageRunner> runner;
    std::vector<Tensor> memory;  // These are the bytes of the tensors that binding made, in the order of their making.
  };

  std::string settings_;
  std::array<Kept, 2> kept_;
};

}  // namespace upslope
