#pragma once

#include <deque>
#include <span>
#include <vector>

#include "upslope/core/kernel_table.h"

namespace upslope {

/// Lazy execution: defers this thread's ops, and the allocation of its new tensors, so that only the needed ops run.
///
/// Work other than an op, such as a transfer, needs a tensor's address. Asking for the address of a tensor that a
/// deferred op uses runs all the deferred ops.
class Deferral {
 public:
  Deferral();
  Deferral(const Deferral&) = delete;
  Deferral& operator=(const Deferral&) = delete;
  ~Deferral();

  /// Returns null if ops run eagerly on this thread.
  static Deferral* current();
  /// Returns a placeholder without values. No needed op may read it.
  static Tensor unknown(const Spec& spec, Device& device);

  /// Makes the ops write the whole storage of `x` into `memory`, which must be contiguous and of the same size.
  void place(const Tensor& x, const Tensor& memory);
  /// Works like place(), but `memory` already holds the values, so they need not be computed.
  void supply(const Tensor& x, const Tensor& memory);
  /// Ends the deferral. It runs the ops that these tensors depend on, and drops the rest.
  void run_for(std::span<const Tensor> wanted);

  /// Runs two chains of ops, neither of which reads what the other writes. A device that can do so takes a matmul from
  /// each in one launch, so that a small one fills the processors that a large one leaves idle.
  static void side_by_side(Device& device, const std::function<void()>& first, const std::function<void()>& second);

  // Only dispatch and Tensor call these two.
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

    /// Allocates the outputs.
    Call call();
    void run();
  };

  void run_all();

  std::deque<Held> held_;
  std::vector<Tensor> supplied_;
};

}  // namespace upslope
