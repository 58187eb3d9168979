#pragma once

#include <deque>
#include <span>
#include <vector>

#include "upslope/core/kernel_table.h"

namespace upslope {

/// Holds back this thread's ops, and the memory of its new tensors, so that only the ops that are needed run.
///
/// Work that is no op, such as a transfer, needs a tensor's address. Asking for one runs all that has been held back.
class Deferral {
 public:
  Deferral();
  Deferral(const Deferral&) = delete;
  Deferral& operator=(const Deferral&) = delete;
  ~Deferral();

  /// Null where ops run at once.
  static Deferral* current();
  /// A tensor that no needed op may read.
  static Tensor unknown(const Spec& spec, Device& device);

  /// Has the ops write all of the storage of `x` into `memory`, which is contiguous and as large.
  void place(const Tensor& x, const Tensor& memory);
  /// The same, where `memory` holds those values already.
  void supply(const Tensor& x, const Tensor& memory);
  /// Ends the deferral. It runs the ops that these tensors depend on, and drops the rest.
  void run_for(std::span<const Tensor> wanted);

  // For dispatch and Tensor.
  void hold(const Call& call);
  void settle(const Tensor& x);

 private:
  struct Held {
    std::string_view name;
    std::shared_ptr<const void> attributes;
    std::vector<Tensor> inputs;
    std::vector<Tensor> outputs;
    double flops;
    Rules rules;
  };

  void run_all();

  std::deque<Held> held_;
  std::vector<Tensor> supplied_;
};

}  // namespace upslope
